package farm.model;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** A dense array in row-major order, in a direct buffer. The garbage collector frees it. */
public final class Tensor {
  // The library copies data that is less aligned.
  private static final int ALIGNMENT = 64;

  private final ByteBuffer memory;
  private final DataType type;
  private int[] shape;

  private Tensor(ByteBuffer memory, DataType type, int[] shape) {
    this.memory = memory;
    this.type = type;
    this.shape = shape.clone();
  }

  /** A new tensor, filled with zeros. */
  public static Tensor allocate(DataType type, int... shape) {
    int bytes = byteCount(type, shape);
    Native.load();
    ByteBuffer memory = ByteBuffer.allocateDirect(bytes + ALIGNMENT);
    int start = (int) (-Native.address(memory) & (ALIGNMENT - 1));
    memory.position(start).limit(start + bytes);
    return new Tensor(memory.slice(), type, shape);
  }

  /**
   * A tensor that shares the bytes between the position and the limit of {@code buffer}, which must
   * be direct and in native byte order.
   */
  public static Tensor wrap(ByteBuffer buffer, DataType type, int... shape) {
    if (!buffer.isDirect()) {
      throw new IllegalArgumentException("The buffer must come from ByteBuffer.allocateDirect.");
    }
    if (type.getBytes() > 1 && buffer.order() != ByteOrder.nativeOrder()) {
      throw new IllegalArgumentException(
          "Call order(ByteOrder.nativeOrder()) on the buffer before you fill it.");
    }
    int bytes = byteCount(type, shape);
    if (buffer.remaining() != bytes) {
      throw new IllegalArgumentException(
          type + Arrays.toString(shape) + " takes " + bytes + " bytes, but the buffer has "
              + buffer.remaining() + " from its position to its limit.");
    }
    return new Tensor(buffer.slice(), type, shape);
  }

  /** A FLOAT32 tensor with a copy of {@code values}. */
  public static Tensor of(float[] values, int... shape) {
    Tensor tensor = holding(values.length, DataType.FLOAT32, shape);
    tensor.getBuffer().asFloatBuffer().put(values);
    return tensor;
  }

  /** An INT32 tensor with a copy of {@code values}. */
  public static Tensor of(int[] values, int... shape) {
    Tensor tensor = holding(values.length, DataType.INT32, shape);
    tensor.getBuffer().asIntBuffer().put(values);
    return tensor;
  }

  /** An INT64 tensor with a copy of {@code values}. */
  public static Tensor of(long[] values, int... shape) {
    Tensor tensor = holding(values.length, DataType.INT64, shape);
    tensor.getBuffer().asLongBuffer().put(values);
    return tensor;
  }

  public DataType getType() {
    return type;
  }

  public int[] getShape() {
    return shape.clone();
  }

  /** The number of elements. */
  public int getSize() {
    return byteCount(type, shape) / type.getBytes();
  }

  /** A new view of the elements, to read or write: at position 0, and in native byte order. */
  public ByteBuffer getBuffer() {
    ByteBuffer view = memory.duplicate();
    view.limit(byteCount(type, shape));
    return view.slice().order(ByteOrder.nativeOrder());
  }

  public float[] toFloatArray() {
    float[] values = new float[sizeAs(DataType.FLOAT32)];
    getBuffer().asFloatBuffer().get(values);
    return values;
  }

  public int[] toIntArray() {
    int[] values = new int[sizeAs(DataType.INT32)];
    getBuffer().asIntBuffer().get(values);
    return values;
  }

  public long[] toLongArray() {
    long[] values = new long[sizeAs(DataType.INT64)];
    getBuffer().asLongBuffer().get(values);
    return values;
  }

  @Override
  public String toString() {
    return type + Arrays.toString(shape);
  }

  /** All of its room, which an output may not fill. */
  ByteBuffer memory() {
    return memory;
  }

  void reshape(int[] shape) {
    this.shape = shape;
  }

  static int byteCount(DataType type, int[] shape) {
    long bytes = type.getBytes();
    for (int size : shape) {
      bytes *= size;
      if (size < 0 || bytes > Integer.MAX_VALUE - ALIGNMENT) {
        throw new IllegalArgumentException(
            "The shape " + Arrays.toString(shape) + " is negative, or takes 2 GiB or more.");
      }
    }
    return (int) bytes;
  }

  private static Tensor holding(int count, DataType type, int[] shape) {
    int size = byteCount(type, shape) / type.getBytes();
    if (size != count) {
      throw new IllegalArgumentException(
          "The shape " + Arrays.toString(shape) + " takes " + size + " values, not " + count + ".");
    }
    return allocate(type, shape);
  }

  private int sizeAs(DataType wanted) {
    if (type != wanted) {
      throw new IllegalStateException("The tensor holds " + type + ", not " + wanted + ".");
    }
    return getSize();
  }
}
