#include "model.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "model_info.h"

namespace {

int ThreadsFromEnvironment() {
  const char* text = std::getenv("TVM_NUM_THREADS");
  return text ? std::clamp(std::atoi(text), 0, FARM_MAX_THREADS) : 0;
}

bool Same(const std::vector<TensorInfo>& infos, const FarmTensor* tensors, int count) {
  return std::equal(infos.begin(), infos.end(), tensors, tensors + count,
                    [](const TensorInfo& info, const FarmTensor& tensor) {
                      return (info.dtype.code << 8 | info.dtype.bits) == tensor.type &&
                             std::equal(info.shape.begin(), info.shape.end(), tensor.shape,
                                        tensor.shape + tensor.rank);
                    });
}

std::vector<TensorInfo> Describe(const FarmTensor* tensors, int count) {
  std::vector<TensorInfo> infos;
  for (const FarmTensor* tensor = tensors; tensor < tensors + count; ++tensor) {
    const DLDataType dtype{static_cast<uint8_t>(tensor->type >> 8),
                           static_cast<uint8_t>(tensor->type & 0xff), 1};
    infos.push_back({tensor->name, dtype, {tensor->shape, tensor->shape + tensor->rank}});
  }
  return infos;
}

}  // namespace

size_t TensorInfo::bytes() const {
  size_t total = dtype.bits / 8;
  for (int64_t size : shape) total *= size;
  return total;
}

Model::Model(const std::string& library, int threads)
    : model_(library, threads ? threads : ThreadsFromEnvironment()) {
  const FarmInfo& info = model_.info();
  signature_ = &info.signatures[0];
  for (int i = 0; i < info.signature_count; ++i) {
    const FarmSignature& each = info.signatures[i];
    if (Same(kInputs, each.inputs, info.input_count)) signature_ = &each;
  }
  inputs_ = Describe(signature_->inputs, info.input_count);
  outputs_ = Describe(signature_->outputs, info.output_count);
}

void Model::Run(const std::vector<const void*>& inputs, const std::vector<void*>& outputs) {
  if (inputs.size() != inputs_.size() || outputs.size() != outputs_.size()) {
    throw std::runtime_error("Run takes one buffer for each of the model's inputs and outputs");
  }
  std::vector<FarmTensor> given(signature_->inputs, signature_->inputs + inputs.size());
  std::vector<FarmTensor> wanted(signature_->outputs, signature_->outputs + outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) given[i].data = const_cast<void*>(inputs[i]);
  for (size_t i = 0; i < outputs.size(); ++i) wanted[i].data = outputs[i];
  model_.Run(given, std::move(wanted));
}
