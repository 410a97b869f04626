import farm.model.Model;
import java.io.File;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;

/** Runs the input file through an AAR for a GPU, as an app would, and compares with scores.bin. */
public class OnGpu {
  public static void main(String[] arguments) throws Exception {
    Model.setCache(new File("kernels"));
    try (Model model = new Model()) {
      float[] found = model.run(floats(arguments[0]));
      float[] expected = floats("scores.bin");
      for (int i = 0; i < expected.length; i++) {
        if (!(Math.abs(found[i] - expected[i]) <= 1e-4 * (1 + Math.abs(expected[i])))) {
          throw new AssertionError(found[i] + " is not " + expected[i]);
        }
      }
      System.out.println("Right on " + model.getBackend());
    }
  }

  static float[] floats(String file) throws Exception {
    byte[] bytes = Files.readAllBytes(Path.of(file));
    float[] values = new float[bytes.length / 4];
    ByteBuffer.wrap(bytes).order(ByteOrder.nativeOrder()).asFloatBuffer().get(values);
    return values;
  }
}
