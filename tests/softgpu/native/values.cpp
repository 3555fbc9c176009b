// Gives CUDA ops their values, by running each of them twice.
//
// The rehearsal is torch's own CUDA code. Its launches do nothing, but it checks the arguments,
// allocates outputs and temporaries, synchronises, and advances the generator. Then the CPU's
// kernel computes on the same memory. BackendSelect is the dispatch key for this, since it lies
// below autograd and autocast, and above both backends.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include "races.h"

extern "C" int cudaStreamSynchronize(void* stream);

namespace {
using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

RaceFinder race_finder;
thread_local bool is_inside_op = false;

// The ops that an op calls go straight to their backend.
struct InsideOp {
  explicit InsideOp(bool is_rehearsal) {
    is_inside_op = true;
    softgpu_rehearse(is_rehearsal);
  }
  ~InsideOp() {
    is_inside_op = false;
    softgpu_rehearse(false);
  }
};

// Lends the CPU's generator to one random op, so that CUDA's seed and offset decide its draws.
class BorrowedGenerator {
 public:
  explicit BorrowedGenerator(uint64_t seed) { generator_.set_current_seed(seed); }
  ~BorrowedGenerator() { generator_.set_state(state_); }

 private:
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  Tensor state_ = generator_.get_state();
};

bool is_list_of_tensors(const IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
  if (!is_list_of_tensors(value)) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

std::vector<Tensor> tensors_of(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// A CPU tensor over the same bytes.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  return at::for_blob(tensor.data_ptr(), tensor.sizes())
      .strides(tensor.strides())
      .options(options)
      .target_device(at::Device(at::kCPU))
      .make_tensor();
}

// One call of an op on CUDA tensors.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Stack& stack)
      : op_(op),
        schema_(op.schema()),
        arguments_(stack.end() - schema_.arguments().size(), stack.end()) {
    for (const IValue& argument : arguments_)
      for (const Tensor& tensor : tensors_of(argument))
        if (tensor.is_cuda()) device_ = tensor.device();
  }

  // Indexing with a mask has a shape that depends on values, which a rehearsal lacks.
  bool indexes_with_mask() const {
    if (schema_.name().find("index") == std::string::npos) return false;
    if (arguments_.size() < 2 || !is_list_of_tensors(arguments_[1])) return false;
    for (const Tensor& index : tensors_of(arguments_[1]))
      if (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte) return true;
    return false;
  }

  uint64_t seed() const {
    at::Generator generator = at::globalContext().defaultGenerator(device_);
    for (const IValue& argument : arguments_)
      if (argument.isGenerator()) generator = argument.toGenerator();
    return c10::twang_mix64(c10::twang_mix64(generator.current_seed()) + generator.get_offset());
  }

  std::vector<Use> uses(const Stack& results) const {
    std::vector<Use> all;
    for (size_t i = 0; i < arguments_.size(); i++) {
      const c10::AliasInfo* alias = schema_.arguments()[i].alias_info();
      for (const Tensor& each : tensors_of(arguments_[i]))
        all.push_back({each, alias && alias->isWrite()});
    }
    for (const IValue& result : results)
      for (const Tensor& each : tensors_of(result)) all.push_back({each, true});
    return all;
  }

  void look_for_races(const Stack& results) const {
    // The rehearsal of a blocking copy to or from the host has waited for its stream already.
    bool is_blocking = schema_.name() == "aten::copy_" && !arguments_[2].toBool() &&
                       arguments_[0].toTensor().is_cuda() != arguments_[1].toTensor().is_cuda();
    if (!is_blocking) race_finder.note(schema_.name(), device_, uses(results));
  }

  // Where only memory matters, an op on a large tensor is left out. Its small results are 0.
  bool skip_if_large(const Stack& results) const {
    auto is_large = [](const Tensor& tensor) {
      return tensor.has_storage() && int64_t(tensor.storage().nbytes()) > softgpu.largest_bytes;
    };
    auto all = uses(results);
    if (std::none_of(all.begin(), all.end(), [&](const Use& use) { return is_large(use.tensor); }))
      return false;
    for (size_t i = 0; i < results.size(); i++)
      for (const Tensor& each : tensors_of(results[i]))
        if (!schema_.returns()[i].alias_info() && !is_large(each)) host_view(each).zero_();
    return true;
  }

  // Compute into the results of the rehearsal.
  void fill(Stack& results) const {
    Stack computed = host_arguments(/*is_rehearsed=*/true);
    op_.callBoxed(&computed);
    for (size_t i = 0; i < results.size(); i++) {
      if (schema_.returns()[i].alias_info()) continue;
      if (results[i].isTensor()) copy_values(results[i].toTensor(), computed[i].toTensor());
      else if (!results[i].isTensorList()) results[i] = computed[i];
      else for (size_t j = 0; j < results[i].toListRef().size(); j++)
        copy_values(results[i].toTensorList()[j], computed[i].toTensorList()[j]);
    }
  }

  // Compute with no rehearsal, and move the results to the device.
  Stack compute() const {
    const Stack given = host_arguments(/*is_rehearsed=*/false);
    Stack results = given;
    op_.callBoxed(&results);
    for (size_t i = 0; i < arguments_.size(); i++) {
      if (!schema_.arguments()[i].is_out()) continue;
      const Tensor& values = given[i].toTensor();
      copy_values(arguments_[i].toTensor().resize_(values.sizes()), values);
    }
    for (size_t i = 0; i < results.size(); i++) {
      const c10::AliasInfo* alias = schema_.returns()[i].alias_info();
      results[i] = alias ? argument_with(*alias) : map_tensors(results[i], [&](const Tensor& values) {
        Tensor moved = at::empty_like(values, values.options().device(device_));
        copy_values(moved, values);
        return moved;
      });
    }
    return results;
  }

 private:
  static void copy_values(const Tensor& target, const Tensor& values) {
    if (target.defined() && values.defined() && target.numel() && values.numel())
      host_view(target).copy_(values.reshape(target.sizes()));
  }

  IValue argument_with(const c10::AliasInfo& alias) const {
    for (size_t i = 0;; i++) {
      const c10::AliasInfo* own = schema_.arguments().at(i).alias_info();
      if (own && *own == alias) return arguments_[i];
    }
  }

  Stack host_arguments(bool is_rehearsed) const {
    // CUDA's kernels compute 16-bit floats in float32, and round once.
    bool widens = is_rehearsed && !schema_.is_mutable();
    Stack converted;
    for (size_t i = 0; i < arguments_.size(); i++) {
      const c10::Argument& formal = schema_.arguments()[i];
      IValue value = map_tensors(arguments_[i], [&](const Tensor& tensor) {
        Tensor view = host_view(tensor);
        if (formal.is_out() && !is_rehearsed) return at::empty({0}, view.options());
        bool is_narrow = tensor.is_cuda() && c10::isReducedFloatingType(tensor.scalar_type());
        return widens && is_narrow ? view.to(at::kFloat) : view;
      });
      if (value.isGenerator()) value = IValue();
      if (value.isDevice()) value = c10::Device(at::kCPU);
      if (widens && formal.name() == "half_to_float") value = false;
      if (widens && formal.name() == "input_dtype" &&
          c10::isReducedFloatingType(value.toScalarType()))
        value = at::kFloat;
      converted.push_back(value);
    }
    return converted;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const Stack arguments_;
  c10::Device device_{at::kCUDA};
};

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(bool needs_values, bool is_random) : needs_values_(needs_values), is_random_(is_random) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    keys = keys & c10::DispatchKeySet(keys.FULL_AFTER, c10::DispatchKey::BackendSelect);
    if (is_inside_op || keys.highestPriorityTypeId() != c10::DispatchKey::CUDA)
      return op.redispatchBoxed(keys, stack);

    const Call call(op, *stack);
    const uint64_t seed = is_random_ ? call.seed() : 0;
    const bool is_rehearsed = !needs_values_ && !call.indexes_with_mask();
    Stack results;
    if (is_rehearsed) {
      InsideOp rehearsal(true);
      op.redispatchBoxed(keys, stack);
      results = torch::jit::pop(*stack, op.schema().returns().size());
    } else {
      torch::jit::drop(*stack, op.schema().arguments().size());
      cudaStreamSynchronize(nullptr);  // On a card, such an op waits for a count.
    }

    c10::impl::ExcludeDispatchKeyGuard bare(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks);
    InsideOp computation(false);
    std::optional<BorrowedGenerator> generator;
    if (is_random_) generator.emplace(seed);
    if (!is_rehearsed) results = call.compute();
    else if (!(softgpu.largest_bytes && call.skip_if_large(results))) call.fill(results);
    if (softgpu.finds_races) call.look_for_races(results);
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  const bool needs_values_, is_random_;
};
}  // namespace

extern "C" void softgpu_forget_uses() { race_finder.forget(); }

extern "C" void softgpu_give_values(const char* space, const char* op, int needs_values,
                                    int is_random) {
  // Never destroyed, since ops may still run while the interpreter shuts down.
  auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::BackendSelect,
                                     __FILE__, __LINE__);
  auto kernel = std::make_unique<Kernel>(needs_values, is_random);
  library->impl(op, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}
