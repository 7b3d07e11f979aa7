// A "cuda" device for the CPU build of torch. Its tensors lie in host memory. An operator relabels
// them as the CPU's, runs the CPU's kernel, and labels them and its results as CUDA's again.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>

using namespace c10;

static const Device kDevice(kCUDA, 0), kHost(kCPU);

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  static Stream only() { return Stream(Stream::DEFAULT, kDevice); }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return only(); }
  Stream getDefaultStream(Device) const override { return only(); }
  Stream getNewStream(Device, int) const override { return only(); }
  Stream exchangeStream(Stream) const noexcept override { return only(); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct HostMemory : Allocator {
  DataPtr allocate(size_t size) override {
    auto memory = GetCPUAllocator()->allocate(size);
    memory.unsafe_set_device(kDevice);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
static HostMemory allocator;
REGISTER_ALLOCATOR(kCUDA, &allocator)

static at::Generator& generator() {
  static auto only = at::detail::createCPUGenerator(7);
  return only;
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return generator(); }
  // The same one, since Python has no other way to reach it.
  Generator getNewGenerator(DeviceIndex) const override { return generator(); }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return false; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

static void relabel(const at::Tensor& tensor, Device device) {
  auto* impl = tensor.unsafeGetTensorImpl();
  Storage storage = impl->unsafe_storage();
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  bool allowed = impl->allow_tensor_metadata_change();
  impl->set_allow_tensor_metadata_change(true);
  impl->set_storage_keep_dtype(storage);
  impl->set_allow_tensor_metadata_change(allowed);
  impl->_change_backend_component_keys(device);
}

template <class Visit>
static void each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

static bool has_any(const std::string& name, std::initializer_list<const char*> words) {
  for (auto word : words)
    if (name.find(word) != std::string::npos) return true;
  return false;
}

static bool uses_tf32(const std::string& name) {
  bool convolves = has_any(name, {"aten::convolution"});
  if (!convolves && name != "aten::mm" && name != "aten::addmm" && name != "aten::bmm") return false;
  auto kind = convolves ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, kind);
  return precision == at::Float32Precision::TF32;
}

// cuDNN is free to pick a kernel without TF32, as it does for some 1 x 1 convolutions.
static bool declines_tf32(ArrayRef<IValue> arguments) {
  bool is_pointwise = false;
  for (const auto& value : arguments) {
    if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().dim() != 4) continue;
    if (!value.toTensor().is_contiguous()) return false;
    is_pointwise |= value.toTensor().size(2) * value.toTensor().size(3) == 1;
  }
  return is_pointwise;
}

static void round_to_tf32(IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return;
  if (value.toTensor().dim() < 2 || value.toTensor().scalar_type() != kFloat) return;
  auto rounded = value.toTensor().clone();
  auto* words = (uint32_t*)rounded.data_ptr();
  for (int64_t i = 0; i < rounded.numel(); i++) words[i] = (words[i] + 0x1000) & ~0x1fffu;
  value = rounded;
}

static void prepare(const std::string& argument, IValue& value) {
  static bool no_double = getenv("STANDIN_NO_DOUBLE");
  if (value.isDevice()) value = kHost;
  if (argument == "generator") {
    if (value.isNone()) value = generator();
    TORCH_CHECK(value.toGenerator() == generator(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
  }
  if (no_double && argument == "dtype" && value.isInt())
    TORCH_CHECK_TYPE(value.toScalarType() != kDouble,
                     "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                     "support float64. Please use float32 instead.");
}

static void run_on_host(const OperatorHandle& op, Stack* stack) {
  static std::recursive_mutex mutex;
  std::lock_guard<std::recursive_mutex> lock(mutex);
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  std::vector<at::Tensor> on_device;
  bool on_host = false;
  for (size_t i = first; i < stack->size(); i++) {
    each_tensor((*stack)[i], [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) on_device.push_back(tensor);
      on_host |= !tensor.is_cuda() && tensor.dim() > 0;
    });
    prepare(arguments[i - first].name(), (*stack)[i]);
  }
  TORCH_CHECK(!on_host || on_device.empty() || has_any(name, {"copy_", "index", "is_set_to", "ctc"}),
              "Expected all tensors to be on the same device, but found at least two devices, "
              "cuda:0 and cpu! (", name, ")");

  auto label_inputs = [&](Device device) {
    for (auto& tensor : on_device) relabel(tensor, device);
  };
  label_inputs(kHost);
  impl::ExcludeDispatchKeyGuard below_python(
      DispatchKeySet(DispatchKeySet::FULL) -
      DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::Python) -
      DispatchKeySet(DispatchKeySet::RAW, full_backend_mask) -
      DispatchKeySet({DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor}));
  try {
    if (uses_tf32(name) && !declines_tf32(ArrayRef<IValue>(*stack).slice(first)))
      for (size_t i = first; i < stack->size(); i++) round_to_tf32((*stack)[i]);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (...) {
    label_inputs(kDevice);
    throw;
  }
  for (size_t i = first; name != "aten::copy_" && i < stack->size(); i++)
    each_tensor((*stack)[i], [](const at::Tensor& tensor) { relabel(tensor, kDevice); });
  label_inputs(kDevice);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// These have a kernel for every backend, which would go before the fallback.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (auto name : {"copy_", "convolution", "convolution_backward", "mm", "addmm", "bmm",
                    "native_layer_norm", "native_group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

static int64_t choose_attention(const at::Tensor& query, const at::Tensor&, const at::Tensor&,
                                const std::optional<at::Tensor>& mask, double, bool,
                                std::optional<double>, bool grouped) {
  enum { kMath, kFlash, kEfficient, kCudnn };
  auto& switches = at::globalContext();
  bool fuses = query.scalar_type() != kDouble && query.dim() == 4;
  bool narrow = fuses && query.element_size() == 2;
  if (narrow && !mask && switches.userEnabledFlashSDP()) return kFlash;
  if (fuses && !grouped && switches.userEnabledMemEfficientSDP()) return kEfficient;
  if (switches.userEnabledMathSDP()) return kMath;
  TORCH_CHECK(narrow && switches.userEnabledCuDNNSDP(), "No available kernel. Aborting execution.");
  return kCudnn;
}
static int registered = (at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention), 0);
