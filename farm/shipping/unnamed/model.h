// A model at one shape, on plain buffers. farm_model.h takes any shape, and checks buffers' sizes.
#pragma once

#include <farm_model.h>
#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

struct TensorInfo {
  const char* name;
  DLDataType dtype;
  std::vector<int64_t> shape;

  size_t bytes() const;
};

// Failures throw std::runtime_error.
class Model {
 public:
  // In an Android app, `library` is just "libmodel.so".
  // With 0 threads it takes TVM_NUM_THREADS if that is set, and else as many as it was tuned for.
  explicit Model(const std::string& library, int threads = 0);

  // As the library describes them. For this bundle's, they are model_info.h's kInputs and kOutputs.
  const std::vector<TensorInfo>& inputs() const { return inputs_; }
  const std::vector<TensorInfo>& outputs() const { return outputs_; }

  // Dense buffers in the order of inputs() and outputs(), each of its TensorInfo's bytes().
  void Run(const std::vector<const void*>& inputs, const std::vector<void*>& outputs);

 private:
  farm::Model model_;
  const FarmSignature* signature_ = nullptr;
  std::vector<TensorInfo> inputs_, outputs_;
};
