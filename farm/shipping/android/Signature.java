package farm.model;

import java.util.Collections;
import java.util.List;

/** One set of input shapes that the model takes, and the largest outputs that they can give. */
public final class Signature {
  private final List<TensorInfo> inputs;
  private final List<TensorInfo> outputs;

  Signature(List<TensorInfo> inputs, List<TensorInfo> outputs) {
    this.inputs = Collections.unmodifiableList(inputs);
    this.outputs = Collections.unmodifiableList(outputs);
  }

  public List<TensorInfo> getInputs() {
    return inputs;
  }

  public List<TensorInfo> getOutputs() {
    return outputs;
  }

  boolean takes(Tensor[] given) {
    boolean fits = given.length == inputs.size();
    for (int i = 0; fits && i < given.length; i++) {
      fits = inputs.get(i).describes(given[i]);
    }
    return fits;
  }

  @Override
  public String toString() {
    return inputs + " -> " + outputs;
  }
}
