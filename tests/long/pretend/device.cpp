// A second torch device, on the CPU's memory. Each operator runs by torch's fallback to the CPU,
// after the checks that CUDA would make, and is counted if CUDA would wait for it.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <random>
#include <set>

namespace {
using Names = const std::set<std::string>;
constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(TYPE, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

// The CPU's kernels for these, and for views, do not ask where the memory is.
Names DIRECT = {"set_", "resize_", "is_set_to", "_local_scalar_dense"};
// The host needs their result, or its size.
Names WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount",
                 "_unique2", "unique_consecutive", "unique_dim", "repeat_interleave"};
// On CUDA they add in no fixed order, unless torch is told to be deterministic.
Names UNORDERED = {"index_add", "scatter_add", "cumsum"};
Names INDEXING = {"index", "_index_put_impl_"};

std::atomic<long> waits;
thread_local bool in_kernel;  // where the fallback's own copies must not count

struct KernelScope {
  bool outer = std::exchange(in_kernel, true);
  ~KernelScope() { in_kernel = outer; }
};

struct Memory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    if (data) std::memset(data, 0xff, size);  // NaN, for whatever reads memory before writing it
    return {data, data, c10::free_cpu, DEVICE};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }
} memory;

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, KEYS, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &memory, KEYS, c10::dtype_or_default(type));
}

at::Tensor seen_from_cpu(const at::Tensor& x) {
  if (x.is_cpu()) return x;
  return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), at::TensorOptions(x.dtype()));
}

// A copy to or from the host waits, unless it is asked not to.
at::Tensor transfer(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  if (!in_kernel && !non_blocking && (target.is_cpu() || source.is_cpu())) waits++;
  at::AutoDispatchBelowADInplaceOrView untracked;
  seen_from_cpu(target).copy_(seen_from_cpu(source));
  return target;
}

at::Tensor resize_and_copy(const at::Tensor& source, const at::Tensor& target) {
  if (target.sizes() != source.sizes()) target.resize_(source.sizes());
  return transfer(source, target, false);
}

void check(const c10::IValue& value, const c10::Argument& argument, const std::string& name) {
  if (value.isList())
    for (const auto& item : value.toListRef()) check(item, argument, name);
  if (!value.isTensor() || !value.toTensor().defined()) return;
  const auto& tensor = value.toTensor();
  if (INDEXING.count(name) && argument.name() == "indices") {
    if (!in_kernel && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) waits++;
    return;
  }
  bool is_number = tensor.dim() == 0 && !argument.alias_info();
  TORCH_CHECK(!tensor.is_cpu() || is_number, name, " was given '", argument.name(),
              "' on the CPU, and other tensors on the device");
}

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(schema.name().rfind(':') + 1);
  const auto& arguments = schema.arguments();
  for (size_t i = 0; i < arguments.size(); i++)
    check(torch::jit::peek(*stack, i, arguments.size()), arguments[i], name);
  if (!in_kernel && WAITING.count(name)) waits++;

  KernelScope scope;
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if (DIRECT.count(name) || (alias && !alias->isWrite()))
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  at::native::cpu_fallback(op, stack);

  if (UNORDERED.count(name) && !at::globalContext().deterministicAlgorithms()) {
    static thread_local std::mt19937 noise(0);  // which no run seeds again
    auto result = seen_from_cpu(stack->back().toTensor());
    if (result.is_floating_point() && noise() % 2) result.mul_(1 + 0x1p-22);
  }
}

// There is one device with one stream, and its work is done by the time a call returns.
struct Streams : c10::impl::NoOpDeviceGuardImpl<TYPE> {
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getDefaultStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream getStream(c10::Device device) const noexcept override { return getDefaultStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void block(void*, const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Streams);

struct Runtime : at::PrivateUse1HooksInterface {
  Runtime() {
    at::RegisterPrivateUse1HooksInterface(this);
    c10::SetAllocator(TYPE, &memory);
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isAvailable() const override { return true; }
  bool isBuilt() const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
} runtime;

auto boxed() { return torch::CppFunction::makeFromBoxedFunction<&run>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", transfer);
  library.impl("_copy_from_and_resize", resize_and_copy);
  // torch's defaults for a new device would refuse these, or compute them otherwise.
  for (auto* name : {"convolution", "convolution_backward", "native_layer_norm", "_grouped_mm"})
    library.impl(name, boxed());
}
}  // namespace

// Autocast follows CUDA's lists, which differ from the CPU's.
namespace at::autocast {
#define TO_HALF(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define TO_FLOAT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define TO_FLOAT_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define TO_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(TO_HALF)
  AT_FORALL_FP32(TO_FLOAT)
  AT_FORALL_FP32_SET_OPT_DTYPE(TO_FLOAT_RESULT)
  AT_FORALL_PROMOTE(TO_WIDEST)
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
}  // namespace at::autocast

extern "C" long count_waits() { return waits; }
