import farm.model.DataType;
import farm.model.Model;
import farm.model.Tensor;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/** Uses the AARs of test_aar.py as an app would. It ends with an exception if anything is wrong. */
public class TwoModels {
  static float[] image;
  static float[] scores;

  public static void main(String[] arguments) throws Exception {
    image = floats("image.bin");
    scores = floats("scores.bin");
    try (Model classifier = new Model(2);
        farm.default_.Model lookup = new farm.default_.Model(1)) {
      describesItself(classifier, lookup);
      takesBuffers(classifier);
      refusesWhatDoesNotFit(classifier);
      runsFromManyThreads(classifier, lookup);
    }
    closesWhileItRuns();
    System.out.println("All is well.");
  }

  static void describesItself(Model classifier, farm.default_.Model lookup) {
    same("[[data: FLOAT32[1, 3, 24, 24]] -> [scores: FLOAT32[1, 10]]]", classifier.getSignatures());
    same("[ids \"\\\uD83D\uDE00: INT64[3], scale: FLOAT32[]]", lookup.getInputs());
    same("[rows: FLOAT32[3, 2], next: INT64[3]]", lookup.getOutputs());
    same("2", classifier.getThreads());
    check(!classifier.getTarget().isEmpty(), "no target");
    check(classifier.getBackend().equals("cpu"), "not on the CPU");
  }

  static void takesBuffers(Model model) {
    isRight(model.run(image));

    ByteBuffer own = ByteBuffer.allocateDirect(4 * image.length + 4).order(ByteOrder.nativeOrder());
    own.position(4);
    Tensor unaligned = Tensor.wrap(own.asReadOnlyBuffer().order(own.order()), DataType.FLOAT32, 1, 3, 24, 24);
    own.asFloatBuffer().put(image);
    Tensor roomy = Tensor.allocate(DataType.FLOAT32, 50);
    model.runInto(new Tensor[] {unaligned}, new Tensor[] {roomy});
    same("FLOAT32[1, 10]", roomy);
    same("40", roomy.getBuffer().capacity());
    isRight(roomy.toFloatArray());
  }

  static void refusesWhatDoesNotFit(Model model) {
    Tensor good = Tensor.of(image, 1, 3, 24, 24);
    refused("24", () -> model.run(Tensor.of(image, 1, 24, 24, 3)));
    refused("", () -> model.run(Tensor.allocate(DataType.INT32, 1, 3, 24, 24)));
    refused("", () -> model.run());
    refused("", () -> model.run(good, good));
    refused("axes", () -> model.run(Tensor.allocate(DataType.FLOAT32, new int[40])));
    refused("1728 values, not 5", () -> model.run(new float[5]));
    refused("", () -> new Model(-1));

    Tensor[] inputs = {good};
    ByteBuffer readOnly = ByteBuffer.allocateDirect(40).asReadOnlyBuffer().order(ByteOrder.nativeOrder());
    refused("", () -> model.runInto(inputs, new Tensor[0]));
    refused("", () -> model.runInto(inputs, new Tensor[] {Tensor.allocate(DataType.FLOAT32, 9)}));
    refused("FLOAT32", () -> model.runInto(inputs, new Tensor[] {Tensor.allocate(DataType.INT32, 10)}));
    refused("writable", () -> model.runInto(inputs, new Tensor[] {Tensor.wrap(readOnly, DataType.FLOAT32, 10)}));

    refused("allocateDirect", () -> Tensor.wrap(ByteBuffer.allocate(4), DataType.UINT8, 4));
    refused("nativeOrder", () -> Tensor.wrap(ByteBuffer.allocateDirect(4), DataType.FLOAT32, 1));
    refused("8 bytes", () -> Tensor.wrap(ByteBuffer.allocateDirect(4), DataType.UINT8, 8));
    refused("negative", () -> Tensor.allocate(DataType.UINT8, -1, -1));
    refused("2 GiB", () -> Tensor.allocate(DataType.FLOAT32, 65536, 65536));
    isRight(model.run(good).get(0).toFloatArray());
  }

  static void runsFromManyThreads(Model shared, farm.default_.Model lookup) throws Exception {
    List<Callable<Void>> jobs = new ArrayList<>();
    for (int job = 0; job < 6; job++) {
      long id = job % 4;
      float scale = job + 1;
      jobs.add(() -> {
        try (Model own = new Model(1)) {
          for (int round = 0; round < 20; round++) {
            isRight(shared.run(image));
            isRight(own.run(image));
            List<farm.default_.Tensor> outputs = lookup.run(
                farm.default_.Tensor.of(new long[] {id, 0, 3}, 3),
                farm.default_.Tensor.of(new float[] {scale}));
            float[] rows = {2 * id * scale, (2 * id + 1) * scale, 0, scale, 6 * scale, 7 * scale};
            check(Arrays.equals(rows, outputs.get(0).toFloatArray()), "wrong rows");
            check(Arrays.equals(new long[] {id + 1, 1, 4}, outputs.get(1).toLongArray()), "wrong ids");
          }
        }
        return null;
      });
    }
    ExecutorService pool = Executors.newFixedThreadPool(jobs.size());
    try {
      for (Future<Void> done : pool.invokeAll(jobs)) {
        done.get();
      }
    } finally {
      pool.shutdown();
    }
  }

  static void closesWhileItRuns() throws Exception {
    Model model = new Model(2);
    new Thread(model::close).start();
    try {
      while (true) {
        isRight(model.run(image));
      }
    } catch (IllegalStateException closed) {
      same("The model is closed.", closed.getMessage());
    }
    model.close();
  }

  static void isRight(float[] found) {
    check(found.length == scores.length, "wrong length");
    for (int i = 0; i < found.length; i++) {
      check(Math.abs(found[i] - scores[i]) < 1e-5, "wrong scores: " + Arrays.toString(found));
    }
  }

  static void refused(String words, Runnable call) {
    try {
      call.run();
    } catch (IllegalArgumentException error) {
      check(!error.getMessage().isEmpty() && error.getMessage().contains(words), error.toString());
      return;
    }
    throw new AssertionError("not refused");
  }

  static void same(String expected, Object found) {
    check(expected.equals(found.toString()), "expected " + expected + ", found " + found);
  }

  static void check(boolean holds, String message) {
    if (!holds) {
      throw new AssertionError(message);
    }
  }

  static float[] floats(String file) throws Exception {
    ByteBuffer bytes = ByteBuffer.wrap(Files.readAllBytes(Path.of(file)));
    float[] values = new float[bytes.remaining() / 4];
    bytes.order(ByteOrder.nativeOrder()).asFloatBuffer().get(values);
    return values;
  }
}
