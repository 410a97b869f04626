package farm.model;

import java.util.Arrays;

/** The description of one input or output. */
public final class TensorInfo {
  private final String name;
  private final DataType type;
  private final int[] shape;

  TensorInfo(String name, DataType type, int[] shape) {
    this.name = name;
    this.type = type;
    this.shape = shape;
  }

  /** Its name in the ONNX model. */
  public String getName() {
    return name;
  }

  public DataType getType() {
    return type;
  }

  public int[] getShape() {
    return shape.clone();
  }

  /** A new tensor of this type and shape, filled with zeros. */
  public Tensor allocate() {
    return Tensor.allocate(type, shape);
  }

  boolean describes(Tensor tensor) {
    return type == tensor.getType() && Arrays.equals(shape, tensor.getShape());
  }

  @Override
  public String toString() {
    return name + ": " + type + Arrays.toString(shape);
  }
}
