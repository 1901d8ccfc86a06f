// A CUDA device for torch's CPU build. Its tensors lie in host memory, and each kernel is the CPU's, called on
// twins of them. Everything above the kernels is torch's own: dispatch, autograd, autocast.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/RNN.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_cudnn_rnn.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "blocks.h"
#include "timeline.h"

extern "C" {
int64_t simulated_offset = 0;  // of the device's generator, which each draw moves on
}

namespace {

using at::Tensor;
const c10::Device kDevice(c10::kCUDA, 0);
const c10::DispatchKeySet kOnHost(c10::DispatchKey::CPU), kOnDevice(c10::DispatchKey::CUDA);

// Never destroyed, because tensors outlive this library's statics.
auto& mutex = *new std::recursive_mutex;
auto& cache = *new BlockCache;
auto& timeline = *new Timeline;
auto& pinned = *new std::map<const char*, size_t>;
Counter pinned_bytes;
thread_local int current_stream = 0;

// As `Build` in `__init__.py`.
struct Build {
  int64_t workspace_bytes;
  bool keeps_workspace, efficient_shares_heads, has_miopen;
} build;

// A block of the cache, while it is in use. The profiler of the thread that takes or frees it is told.
class Block {
 public:
  explicit Block(int64_t size) {
    std::lock_guard lock(mutex);
    handle_ = cache.take(size, current_stream);
    report(handle_->size);
  }
  Block(const Block&) = delete;
  ~Block() {
    std::lock_guard lock(mutex);
    const int64_t size = handle_->size;
    cache.give_back(handle_);
    report(-size);
  }
  int stream() const { return handle_->stream; }

 private:
  void report(int64_t size) {
    c10::reportMemoryUsageToProfiler(this, size, cache.allocated.current, cache.reserved.current, kDevice);
  }
  BlockCache::Handle handle_;
};

struct Allocation {
  Block block;
  void* data;
  Uses uses;
  bool is_recorded = false;  // by `record_stream`, after which the allocator itself waits
};

// A huge block stays untouched, so that a test can fill the device without filling the host.
void* poisoned(size_t size) {
  return std::memset(std::aligned_alloc(512, (size + 511) / 512 * 512), 0xff, size < 256 * kMiB ? size : 0);
}

struct DeviceAllocator : c10::Allocator {
  // The block's last owner may still be at work on its stream, so taking it counts as a write there.
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, kDevice};
    std::lock_guard lock(mutex);
    auto* made = new Allocation{Block(size), poisoned(size)};
    made->uses.writes[current_stream] = timeline.of(current_stream)[current_stream];
    return {made->data, made, &release, kDevice};
  }

  static void release(void* context) {
    std::lock_guard lock(mutex);
    std::unique_ptr<Allocation> gone(static_cast<Allocation*>(context));
    const Clock& owner = timeline.of(gone->block.stream());
    if (!gone->is_recorded && !(owner.covers(gone->uses.reads) && owner.covers(gone->uses.writes)))
      timeline.fault = "memory was freed while another stream may still use it";
    std::free(gone->data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} device_allocator;

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    size = std::bit_ceil(size);
    void* data = poisoned(size);
    pinned_bytes.add(pinned[static_cast<char*>(data)] = size);
    return {data, data, &release, c10::kCPU};
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    pinned_bytes.add(-pinned.extract(static_cast<char*>(data)).mapped());
    std::free(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_allocator;

Allocation* allocation_of(const c10::Storage& storage) {
  return storage.data_ptr().cast_context<Allocation>(&DeviceAllocator::release);
}

bool is_pinned(const void* data) {
  std::lock_guard lock(mutex);
  return pinned.count(static_cast<const char*>(data));
}

void raise_fault() {
  std::lock_guard lock(mutex);
  const std::string fault = std::exchange(timeline.fault, "");
  TORCH_CHECK(fault.empty(), "race on the simulated device: ", fault);
}

void synchronise(int stream) {
  std::lock_guard lock(mutex);
  ++timeline.syncs;
  timeline.host_waits(timeline.of(stream));
}

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static c10::Stream stream(int id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(1 + made_++ % (kStreams - 1)); }
  c10::Stream exchangeStream(c10::Stream to) const noexcept override {
    return stream(std::exchange(current_stream, to.id()));
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    delete static_cast<Clock*>(std::exchange(*event, new Clock(timeline.of(on.id()))));
  }
  void block(void* event, const c10::Stream& on) const override {
    std::lock_guard lock(mutex);
    if (event) timeline.of(on.id()).merge(*static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override { return !event; }  // the device is as slow as it may be
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void synchronizeEvent(void* event) const override {
    std::lock_guard lock(mutex);
    if (event) timeline.host_waits(*static_cast<Clock*>(event));
    raise_fault();
  }
  void synchronizeStream(const c10::Stream& on) const override { synchronise(on.id()), raise_fault(); }
  void synchronizeDevice(c10::DeviceIndex) const override {
    std::lock_guard lock(mutex);
    for (int id = 1; id < kStreams; ++id) timeline.host_waits(timeline.of(id));
    synchronizeStream(stream(0));
  }
  mutable std::atomic<int> made_ = 0;
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  bool compiledWithCuDNN() const override { return !build.has_miopen; }
  bool compiledWithMIOpen() const override { return build.has_miopen; }
  long versionMIOpen() const override { return 30500; }
  long versionCuDNN() const override { return 91900; }
  long versionRuntimeCuDNN() const override { return versionCuDNN(); }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

Tensor viewing(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  made.unsafeGetTensorImpl()->_set_conj(like.is_conj());
  made.unsafeGetTensorImpl()->_set_neg(like.is_neg());
  return made;
}

template <class Change>
c10::IValue mapped(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t at = 0; at < items.size(); ++at) items.set(at, mapped(items.get(at), change));
  return items;
}

// The host's twins of the device's tensors in one call.
class Twins {
 public:
  Tensor of(const Tensor& tensor) {
    for (auto& [real, twin] : tensors_)
      if (real.is_same(tensor)) return twin;
    const c10::Storage& real = tensor.storage();
    auto known = std::ranges::find_if(storages_, [&](auto& pair) { return pair.first.is_alias_of(real); });
    if (known == storages_.end()) {
      c10::DataPtr same(const_cast<void*>(real.data()), c10::kCPU);
      c10::Storage twin(c10::Storage::use_byte_size_t(), real.nbytes(), std::move(same), c10::GetCPUAllocator(), true);
      known = storages_.emplace(known, real, twin);
    }
    return tensors_.emplace_back(tensor, viewing(known->second, kOnHost, tensor)).second;
  }

  // A kernel may have resized what it wrote.
  void follow() {
    for (auto& [real, twin] : storages_) {
      if (twin.data() == real.data()) continue;
      real.set_data_ptr_noswap(device_allocator.clone(twin.data(), twin.nbytes()));
      real.set_nbytes(twin.nbytes());
    }
    for (auto& [real, twin] : tensors_)
      if (real.sizes() != twin.sizes() || real.strides() != twin.strides())
        real.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
  }

  Tensor on_device(const Tensor& result) {
    for (auto& [real, twin] : tensors_)
      if (twin.is_same(result)) return real;
    const c10::Storage& made = result.storage();
    for (auto& [real, twin] : storages_)
      if (twin.is_alias_of(made)) return viewing(real, kOnDevice, result);
    c10::Storage copy(c10::Storage::use_byte_size_t(), made.nbytes(), &device_allocator, true);
    if (made.nbytes()) std::memcpy(copy.mutable_data(), made.data(), made.nbytes());
    storages_.emplace_back(copy, made);
    return viewing(copy, kOnDevice, result);
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

void note_use(const Tensor& tensor, bool writes, const std::string& kernel) {
  std::lock_guard lock(mutex);
  if (Allocation* allocation = allocation_of(tensor.storage()))
    timeline.use(allocation->uses, current_stream, writes, kernel);
}

// Run the CPU's kernel as the next of the current stream.
void launch(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const bool may_mix = name == "aten::copy_" || name == "aten::index" || name == "aten::_index_put_impl_";
  const size_t first = stack->size() - schema.arguments().size();
  std::vector<Tensor> on_host;
  Twins twins;
  (std::lock_guard(mutex), timeline.launch(current_stream));
  for (size_t at = first; at < stack->size(); ++at) {
    const c10::AliasInfo* alias = schema.arguments()[at - first].alias_info();
    c10::IValue& argument = (*stack)[at];
    if (argument.isDevice()) argument = c10::Device(c10::kCPU);
    argument = mapped(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) return note_use(tensor, alias && alias->isWrite(), name), twins.of(tensor);
      TORCH_CHECK(may_mix || !tensor.dim(), "Expected all tensors to be on the same device, in ", name);
      return on_host.emplace_back(tensor);
    });
  }
  raise_fault();
  if (op.hasTag(at::Tag::nondeterministic_seeded)) simulated_offset += 4;
  {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    op.redispatchBoxed(kOnHost, stack);
  }
  twins.follow();
  for (size_t at = first; at < stack->size(); ++at) {
    (*stack)[at] = mapped((*stack)[at], [&](const Tensor& result) {
      if (std::ranges::any_of(on_host, [&](auto& given) { return given.is_same(result); })) return result;
      Tensor real = twins.on_device(result);
      return note_use(real, true, name), real;
    });
  }
}

void kernel(const c10::OperatorHandle& op, c10::Stack* stack) { launch(op, stack); }

// As cuDNN does, it takes a workspace that no model of the planner foresees.
void workspace_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Tensor& first = stack->end()[-int(op.schema().arguments().size())].toTensor();
  const c10::DataPtr workspace = device_allocator.allocate(first.nbytes() / 2);
  launch(op, stack);
}

// cuBLAS has a workspace of one size. Either each thread keeps its own, or each product takes one.
void product_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  thread_local std::optional<Block> workspace;
  launch(op, stack);
  if (!workspace) workspace.emplace(build.workspace_bytes);
  if (!build.keeps_workspace) workspace.reset();
}

// The host must see the values to go on.
void waiting_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  launch(op, stack);
  synchronise(current_stream);
}

// These touch no data, and the CPU's code for them serves any device.
void view_kernel(const c10::OperatorHandle& op, c10::Stack* stack) { op.redispatchBoxed(kOnHost, stack); }

// Only a copy from or to pinned memory, without gaps or a cast, goes on after the call has returned.
void copy_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Tensor to = stack->end()[-3].toTensor(), from = stack->end()[-2].toTensor();
  const bool non_blocking = stack->back().toBool();
  if (to.is_cuda() == from.is_cuda()) return launch(op, stack);
  const Tensor& host = to.is_cuda() ? from : to;
  const bool is_plain = to.dtype() == from.dtype() && host.is_non_overlapping_and_dense();
  const bool goes_on = non_blocking && is_plain && host.numel() && is_pinned(host.storage().data());
  char* start = static_cast<char*>(const_cast<void*>(host.const_data_ptr()));
  (std::lock_guard(mutex), timeline.settle(start, host.nbytes(), current_stream, to.is_cpu()));
  launch(op, stack);
  std::lock_guard lock(mutex);
  if (goes_on) timeline.begin(host.storage(), start, host.nbytes(), current_stream, to.is_cpu());
  else if (to.is_cpu() || !non_blocking) synchronise(current_stream);
}

void empty_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto given = torch::jit::last(*stack, 6);
  const auto sizes = given[0].toDimVector();
  const bool is_strided = op.schema().name() == "aten::empty_strided";
  const auto dtype = c10::dtype_or_default(given[1 + is_strided].toOptional<c10::ScalarType>());
  Tensor made = is_strided ? at::detail::empty_strided_generic(sizes, given[1].toDimVector(), &device_allocator,
                                                               kOnDevice, dtype)
                           : at::detail::empty_generic(c10::IntArrayRef(sizes), &device_allocator, kOnDevice, dtype,
                                                       given[5].toOptional<c10::MemoryFormat>());
  torch::jit::drop(*stack, 6);
  stack->emplace_back(std::move(made));
}

void record_stream_kernel(const c10::OperatorHandle&, c10::Stack* stack) {
  if (Allocation* allocation = allocation_of(stack->end()[-2].toTensor().storage())) allocation->is_recorded = true;
  torch::jit::drop(*stack, 2);
}

// The rules of torch 2.11 for an Ampere card, or for a Hopper where the order of backends puts cuDNN first.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double, bool is_causal, std::optional<double>, bool gqa) {
  using at::SDPBackend;
  const at::Context& settings = at::globalContext();
  const bool is_half = query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16;
  const bool is_plain = query.dim() == 4 && key.dim() == 4 && query.sym_size(0) == key.sym_size(0) &&
                        query.sym_stride(3) == 1 && key.sym_stride(3) == 1 && value.sym_stride(3) == 1;
  for (SDPBackend backend : at::globalContext().sDPPriorityOrder()) {
    if (backend == SDPBackend::math && settings.userEnabledMathSDP()) return int64_t(backend);
    if (!is_plain) continue;
    const bool same_heads = query.sym_size(1) == key.sym_size(1);
    const bool is_aligned = query.sym_size(3) % (is_half ? 8 : 4) == 0;
    bool serves = false;
    if (backend == SDPBackend::flash_attention)
      serves = settings.userEnabledFlashSDP() && is_half && !mask && (same_heads || gqa) &&
               query.sym_size(3) == value.sym_size(3) && (!is_causal || query.sym_size(2) == key.sym_size(2));
    if (backend == SDPBackend::efficient_attention)
      serves = settings.userEnabledMemEfficientSDP() && (is_half || query.scalar_type() == at::kFloat) &&
               (same_heads || (gqa && build.efficient_shares_heads)) && is_aligned;
    if (backend == SDPBackend::cudnn_attention)
      serves = settings.userEnabledCuDNNSDP() && is_half && is_aligned && (same_heads || gqa) &&
               !(mask && mask->requires_grad()) && key.sym_size(2) != 1;
    if (serves) return int64_t(backend);
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

// The weights' storage as one vector, if they lie in it one after another. Finding that out takes their memory.
Tensor flat_weights(at::TensorList weights) {
  const Tensor flat = at::empty({0}, weights[0].options()).set_(weights[0].storage());
  const char* next = static_cast<const char*>(flat.const_data_ptr());
  for (const Tensor& weight : weights)
    if (weight.const_data_ptr() != std::exchange(next, next + weight.nbytes())) return {};
  return flat;
}

void cudnn_layers(int mode, Tensor& output, Tensor& hy, Tensor& cy, const Tensor& input, const Tensor& hx,
                  const Tensor& cx, at::TensorList weights, int64_t layers, double dropout, bool train,
                  bool bidirectional, bool batch_first) {
  const int64_t each = weights.size() / layers / (1 + bidirectional), hidden = (cx.defined() ? cx : hx).size(2);
  std::tie(output, hy, cy, std::ignore, std::ignore) =
      at::_cudnn_rnn(input, weights, each, flat_weights(weights), hx, cx, mode, hidden, each % 2 * hx.size(2), layers,
                     batch_first, dropout, train, bidirectional, {}, {});
}

void cudnn_lstm(Tensor& output, Tensor& hy, Tensor& cy, const Tensor& input, at::TensorList states,
                at::TensorList weights, bool, int64_t layers, double dropout, bool train, bool both, bool by_batch) {
  cudnn_layers(2, output, hy, cy, input, states[0], states[1], weights, layers, dropout, train, both, by_batch);
}

template <int kMode>
void cudnn_one_state(Tensor& output, Tensor& hy, const Tensor& input, const Tensor& hx, at::TensorList weights, bool,
                     int64_t layers, double dropout, bool train, bool both, bool by_batch) {
  Tensor unused;
  cudnn_layers(kMode, output, hy, unused, input, hx, {}, weights, layers, dropout, train, both, by_batch);
}

}  // namespace

extern "C" {

void simulated_set_build(const Build* chosen) { build = *chosen; }

void simulated_set_capacity(int64_t bytes) { cache.capacity = bytes; }

void simulated_install() {
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  // Torch has made its one object for the hooks by now, so ours takes that place.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
  at::native::rnn_relu_cudnn_stub.set_cuda_dispatch_ptr(&cudnn_one_state<0>);
  at::native::rnn_tanh_cudnn_stub.set_cuda_dispatch_ptr(&cudnn_one_state<1>);
  at::native::lstm_cudnn_stub.set_cuda_dispatch_ptr(&cudnn_lstm);
  at::native::gru_cudnn_stub.set_cuda_dispatch_ptr(&cudnn_one_state<3>);
}

void simulated_register(const char* name, const char* kind) {
  using torch::CppFunction;
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  const std::string_view chosen(kind);
  library.impl(name, chosen == "waiting"         ? CppFunction::makeFromBoxedFunction<&waiting_kernel>()
                     : chosen == "workspace"     ? CppFunction::makeFromBoxedFunction<&workspace_kernel>()
                     : chosen == "product"       ? CppFunction::makeFromBoxedFunction<&product_kernel>()
                     : chosen == "view"          ? CppFunction::makeFromBoxedFunction<&view_kernel>()
                     : chosen == "copy"          ? CppFunction::makeFromBoxedFunction<&copy_kernel>()
                     : chosen == "empty"         ? CppFunction::makeFromBoxedFunction<&empty_kernel>()
                     : chosen == "record_stream" ? CppFunction::makeFromBoxedFunction<&record_stream_kernel>()
                                                 : CppFunction::makeFromBoxedFunction<&kernel>());
}

// In the order of `Counters` in `__init__.py`.
void simulated_read(int64_t* into) {
  std::lock_guard lock(mutex);
  for (const Counter& counter : {cache.allocated, cache.reserved, cache.large_blocks, pinned_bytes})
    *into++ = counter.current, *into++ = counter.peak;
  *into++ = timeline.kernels, *into = timeline.syncs;
}

void simulated_reset_peaks() {
  std::lock_guard lock(mutex);
  for (Counter* counter : {&cache.allocated, &cache.reserved, &cache.large_blocks}) counter->peak = counter->current;
}

void simulated_empty_cache() {
  std::lock_guard lock(mutex);
  cache.empty();
}
}
