package farm.model;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;

/** The library's C interface, as jni.c offers it. */
final class Native {
  private static final String LIBRARY = "model";
  // Of FarmStatus.
  private static final int OK = 0;
  private static final int BAD_ARGUMENT = 1;

  private static boolean isLoaded;

  private Native() {}

  /** Not a static initialiser, whose failure would be an Error that apps don't catch. */
  static synchronized void load() {
    if (isLoaded) {
      return;
    }
    try {
      System.loadLibrary(LIBRARY);
      System.loadLibrary(LIBRARY + "-jni");
    } catch (UnsatisfiedLinkError error) {
      throw new ModelException(
          "Can't load lib" + LIBRARY + ".so. Does the AAR have this device's ABI? " + error, error);
    }
    isLoaded = true;
  }

  /** Throws what a FarmStatus stands for. */
  static void check(int status) {
    if (status == BAD_ARGUMENT) {
      throw new IllegalArgumentException(text(error()));
    }
    if (status != OK) {
      throw new ModelException(text(error()));
    }
  }

  /** Text crosses as bytes, since JNI's strings can't take every character in plain UTF-8. */
  static String text(byte[] bytes) {
    return new String(bytes, StandardCharsets.UTF_8);
  }

  static List<Signature> signatures() {
    int[] counts = counts();
    int inputCount = counts[1];
    List<Signature> signatures = new ArrayList<>();
    for (int signature = 0; signature < counts[0]; signature++) {
      List<TensorInfo> inputs = new ArrayList<>();
      List<TensorInfo> outputs = new ArrayList<>();
      for (int i = 0; i < inputCount + counts[2]; i++) {
        int[] layout = layout(signature, i);
        int[] shape = Arrays.copyOfRange(layout, 1, layout.length);
        TensorInfo info = new TensorInfo(text(name(i)), DataType.of(layout[0]), shape);
        (i < inputCount ? inputs : outputs).add(info);
      }
      signatures.add(new Signature(inputs, outputs));
    }
    return Collections.unmodifiableList(signatures);
  }

  /** Of signatures, inputs and outputs. */
  private static native int[] counts();

  /** Here and below, the outputs are numbered after the inputs. */
  private static native byte[] name(int index);

  /** The type's code, then the shape. */
  private static native int[] layout(int signature, int index);

  private static native byte[] error();

  static native long address(ByteBuffer buffer);

  /** The path ends with a zero. */
  static native int setCache(byte[] path);

  static native int open(int threads, long[] handle);

  /** Reads the inputs' types and shapes, and sets the outputs' shapes. */
  static native int run(long handle, int inputCount, ByteBuffer[] data, int[] types, int[][] shapes);

  static native int threads(long handle);

  static native byte[] target(long handle);

  static native byte[] backend(long handle);

  static native void close(long handle);
}
