// A device of type "GPU" for a machine that has none.
//
// TensorFlow's real placer, optimiser, partitioner, GPU kernel registry and executor decide what
// happens. Each kernel that would be launched is noted, and its CPU twin does the arithmetic. Each
// copy is noted too. It reaches into private members, so build it with -fno-access-control.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>

#include "tensorflow/core/common_runtime/device_mgr.h"
#include "tensorflow/core/common_runtime/process_function_library_runtime.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/public/session_options.h"
#include "tensorflow/core/public/version.h"
#include "xla/stream_executor/platform_manager.h"
#include "xla/stream_executor/stream_executor.h"

namespace tensorflow {

// Exported by the CUDA build, whose header for it needs CUDA's own.
struct GPUUtil {
  static void DeviceToDeviceCopy(DeviceContext*, DeviceContext*, Device*, Device*,
                                 AllocatorAttributes, AllocatorAttributes, const Tensor*, Tensor*,
                                 int, StatusCallback);
};

namespace {

// ---- The log: a line of "kind bytes" for each event. Those of one thread can be set apart.

std::mutex log_mutex;
std::string log_text;
std::vector<StatusCallback> held_downloads, held_in_background;
std::atomic<int> running_kernels, idle_ticks;
std::atomic<long> background_thread;
std::atomic<bool> counting;

bool InBackground() { return syscall(SYS_gettid) == background_thread; }

void Note(const std::string& kind, size_t bytes = 0) {
  std::lock_guard<std::mutex> guard(log_mutex);
  idle_ticks = 0;
  log_text += (InBackground() ? "background_" : "") + kind + " " + std::to_string(bytes) + "\n";
}

// ---- Copies. Those to the host are held until nothing else can run, and then released together.
// Each release is one wait, so waits count the round trips that must follow one another.
// The background thread's are held until the count ends. If the program cannot get there without
// them, it is waiting for that thread, and their release is one of its own waits.

constexpr int kTickMicros = 2000, kIdleTicksBeforeRelease = 15, kIdleTicksWhenStuck = 1000;

void ReleaseDownloadsForever() {
  for (;; usleep(kTickMicros)) {
    const int idle = running_kernels > 0 ? 0 : ++idle_ticks;
    std::vector<StatusCallback> wave;
    bool is_the_programs = true;
    {
      std::lock_guard<std::mutex> guard(log_mutex);
      if (idle > kIdleTicksBeforeRelease) wave.swap(held_downloads);
      if (wave.empty() && (!counting || idle > kIdleTicksWhenStuck)) {
        wave.swap(held_in_background);
        is_the_programs = counting;
      }
    }
    if (wave.empty()) continue;
    Note(is_the_programs ? "wait" : "background_wait");
    // A callback may run the rest of its graph, which may wait for the next release.
    std::thread([wave] {
      for (const auto& done : wave) done(absl::OkStatus());
    }).detach();
  }
}

void Copy(const char* kind, const Tensor* from, Tensor* to) {
  if (from->TotalBytes() == 0) return;
  Note(kind, from->TotalBytes());
  std::memcpy(to->data(), from->data(), from->TotalBytes());
}

struct Bus : DeviceContext {
  void CopyCPUTensorToDevice(const Tensor* from, Device*, Tensor* to, StatusCallback done,
                             bool) const override {
    Copy("upload", from, to);
    done(absl::OkStatus());
  }
  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view, Device*, Tensor* to,
                             StatusCallback done) override {
    Copy("download", from, to);
    std::lock_guard<std::mutex> guard(log_mutex);
    (InBackground() ? held_in_background : held_downloads).push_back(done);
  }
  void CopyTensorInSameDevice(const Tensor* from, Device*, Tensor* to,
                              StatusCallback done) const override {
    Copy("local", from, to);
    done(absl::OkStatus());
  }
};

void CopyBetweenDevices(DeviceContext*, DeviceContext*, Device* source, Device* target,
                        AllocatorAttributes, AllocatorAttributes, const Tensor* from, Tensor* to,
                        int, StatusCallback done) {
  Copy(source == target ? "local" : "peer", from, to);
  done(absl::OkStatus());
}

// The copy between two GPUs cannot be registered a second time, so its code is made to jump here.
void DivertCopiesBetweenDevices() {
  auto* code = reinterpret_cast<char*>(&GPUUtil::DeviceToDeviceCopy);
  auto* ours = &CopyBetweenDevices;
  const long page = sysconf(_SC_PAGESIZE);
  mprotect(reinterpret_cast<void*>(reinterpret_cast<long>(code) & -page), 2 * page,
           PROT_READ | PROT_WRITE | PROT_EXEC);
  std::memcpy(code, "\x48\xb8", 2);  // x86-64: mov rax, ours
  std::memcpy(code + 2, &ours, 8);
  std::memcpy(code + 10, "\xff\xe0", 2);  // jmp rax
}

// ---- The device.

// These launch nothing on a card, so their real GPU kernels can run here.
const std::set<std::string> kLaunchNothing = {
    "_Send", "_HostSend", "_Recv", "_HostRecv", "_Arg", "_DeviceArg", "_Retval", "_DeviceRetval",
    "Const", "HostConst", "_EagerConst", "Identity", "IdentityN", "NoOp", "StopGradient",
    "Switch", "_SwitchN", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "ControlTrigger",
    "If", "StatelessIf", "While", "StatelessWhile", "PartitionedCall", "StatefulPartitionedCall",
    "VarHandleOp", "DestroyResourceOp", "ReadVariableOp", "VariableV2",
    "Reshape", "ExpandDims", "Squeeze", "Shape", "Size", "Rank"};

bool IsOfClass(OpKernel* kernel, const char* name) {
  return std::strstr(typeid(*kernel).name(), name) != nullptr;
}

class StandIn : public Device {
 public:
  StandIn(const std::string& name, DeviceFactory* cpus)
      : Device(Env::Default(), BuildDeviceAttributes(name, DEVICE_GPU, Bytes(1L << 34), {})) {
    std::vector<std::unique_ptr<Device>> made;
    cpus->CreateDevices({}, "/job:localhost/replica:0/task:0", &made).IgnoreError();
    twin_ = made[0].get();
    twin_->device_attributes_.set_name(name);  // so that it accepts this device's variables
    twin_->parsed_name_ = parsed_name();
    twins_ = std::make_unique<StaticDeviceMgr>(std::move(made));
    set_tensorflow_cpu_worker_threads(
        const_cast<CpuWorkerThreads*>(twin_->tensorflow_cpu_worker_threads()));

    auto* platform = stream_executor::PlatformManager::PlatformWithName("Host").value();
    info_.stream = platform->ExecutorForDevice(0).value()->CreateStream().value().release();
    info_.default_context = new Bus;
    set_tensorflow_accelerator_device_info(&info_);
  }

  Allocator* GetAllocator(AllocatorAttributes) override { return cpu_allocator(); }
  absl::Status Sync() override { return absl::OkStatus(); }

  absl::Status TryGetDeviceContext(DeviceContext** context) override {
    *context = info_.default_context;
    (*context)->Ref();
    return absl::OkStatus();
  }

  absl::Status MakeTensorFromProto(const TensorProto& proto, const AllocatorAttributes attributes,
                                   Tensor* tensor) override {
    return twin_->MakeTensorFromProto(proto, attributes, tensor);
  }

  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    Launches(kernel) ? RunTwin(kernel, context) : kernel->Compute(context);
  }

  void ComputeAsync(AsyncOpKernel* kernel, OpKernelContext* context,
                    AsyncOpKernel::DoneCallback done) override {
    if (!Launches(kernel)) return kernel->ComputeAsync(context, done);
    RunTwin(kernel, context);
    done();
  }

 private:
  static bool Launches(OpKernel* kernel) {
    idle_ticks = 0;
    if (IsOfClass(kernel, "XlaLocalLaunch")) return true;
    return !kLaunchNothing.count(kernel->type_string()) && !IsOfClass(kernel, "CallOp");
  }

  void RunTwin(OpKernel* kernel, OpKernelContext* context) {
    // Some GPU kernels, such as those for int32, work in host memory.
    bool on_device = kernel->num_outputs() == 0 || IsOfClass(kernel, "XlaLocalLaunch");
    for (auto memory : kernel->output_memory_types()) on_device |= memory == DEVICE_MEMORY;
    ++running_kernels;
    if (on_device) Note("op");

    ProcessFunctionLibraryRuntime functions(
        twins_.get(), env(), nullptr, TF_GRAPH_DEF_VERSION,
        context->function_library()->GetFunctionLibraryDefinition(), {});
    const auto saved = *context->params_;
    context->params_->device = twin_;
    context->params_->op_device_context = nullptr;
    context->params_->function_library = functions.GetFLR(name());
    OpKernel* twin = nullptr;
    context->SetStatus(context->function_library()->CreateKernel(kernel->props_, &twin));
    if (twin != nullptr) twin->Compute(context);
    delete twin;
    *context->params_ = saved;

    idle_ticks = 0;
    --running_kernels;
  }

  Device* twin_;
  std::unique_ptr<StaticDeviceMgr> twins_;
  AcceleratorDeviceInfo info_;
};

class StandInFactory : public DeviceFactory {
 public:
  explicit StandInFactory(int count) : count_(count), cpus_(GetFactory("CPU")) {}

  absl::Status ListPhysicalDevices(std::vector<std::string>* names) override {
    for (int i = 0; i < count_; ++i) names->push_back("/physical_device:GPU:" + std::to_string(i));
    return absl::OkStatus();
  }

  absl::Status CreateDevices(const SessionOptions&, const std::string& task,
                             std::vector<std::unique_ptr<Device>>* devices) override {
    for (int i = 0; i < count_; ++i) {
      devices->push_back(std::make_unique<StandIn>(task + "/device:GPU:" + std::to_string(i), cpus_));
    }
    return absl::OkStatus();
  }

 private:
  const int count_;
  DeviceFactory* const cpus_;
};

}  // namespace

extern "C" void plug_in(int count) {
  const int above_the_real_one = 1000;
  DeviceFactory::Register("GPU", std::make_unique<StandInFactory>(count), above_the_real_one, false);
  DivertCopiesBetweenDevices();
  std::thread(ReleaseDownloadsForever).detach();
}

extern "C" void set_counting(bool on, long background) {
  background_thread = background;
  idle_ticks = 0;
  counting = on;
}

// The log since the last call, which stays valid until the next.
extern "C" const char* take_log() {
  static std::string taken;
  std::lock_guard<std::mutex> guard(log_mutex);
  taken.clear();
  taken.swap(log_text);
  return taken.c_str();
}

}  // namespace tensorflow
