#include "net/nvshmem/world.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <list>
#include <optional>

#include "memory/cuda_driver.hpp"
#include "memory/peer_mapping.hpp"
#include "net/nvshmem/environment.hpp"
#include "net/nvshmem/ibgda.hpp"
#include "net/nvshmem/library.hpp"
#include "net/nvshmem/step.hpp"

namespace shuttle::transport::nvshmem {

struct Session::World {
  static World& instance() {
    static auto* const kWorld = new World;
    return *kWorld;
  }

  std::mutex mutex;
  std::optional<Plan> plan;  // That it runs by.
  bool ibgda = false;
  QueuePairs queue_pairs;
  bool broken = false;    // A collective step failed, so the PEs may be anywhere in it.
  std::list<Slab> slabs;  // The same on every rank of the group.
};

namespace {

constexpr const char* kAskWhy = "run with NVSHMEM_DEBUG=INFO to see why";

// Connecting a large group takes NVSHMEM much longer than any call should take.
constexpr std::chrono::seconds kMinStepTimeout{120};
constexpr std::chrono::hours kMaxStepTimeout{24};

void expect(bool succeeded, const char* action) {
  if (!succeeded) throw refusal(concat("NVSHMEM cannot ", action), kAskWhy);
}

bool running() { return library().nvshmemx_init_status() != NVSHMEM_STATUS_NOT_INITIALIZED; }

DeviceReader reader_of(CUlibrary kernels) {
  static constexpr const char* kAction = "read NVSHMEM's state";
  return {[kernels](const char* name) {
            CUdeviceptr address = 0;
            require(driver().cuLibraryGetGlobal(&address, nullptr, kernels, name), kAction);
            return std::bit_cast<void*>(address);
          },
          [](void* to, const void* from, std::size_t bytes) {
            require(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost), kAction);
          }};
}

/// The table lasts as long as NVSHMEM does, until the process ends.
QueuePairs copy_to_device(const std::vector<QueuePair>& found, const Plan& plan) {
  constexpr const char* kAction = "list NVSHMEM's queue pairs on the GPU";
  if (found.empty()) return {};
  const std::size_t bytes = found.size() * sizeof(QueuePair);
  void* table = nullptr;
  require(cudaMalloc(&table, bytes), kAction);
  require(cudaMemcpyAsync(table, found.data(), bytes, cudaMemcpyHostToDevice, cudaStreamPerThread),
          kAction);
  require(cudaStreamSynchronize(cudaStreamPerThread), kAction);
  const auto count = static_cast<int>(found.size());
  return {static_cast<QueuePair*>(table), count,
          static_cast<std::int16_t>(count / (plan.pes() - 1)), static_cast<std::int16_t>(plan.pe)};
}

}  // namespace

Session::Session(const Bootstrap& bootstrap, const PortRequest& request)
    : bootstrap_(bootstrap),
      request_(request),
      plan_(make_plan(bootstrap, request)),
      world_(World::instance()),
      lock_(world_.mutex, std::defer_lock) {
  const std::vector<int> started = bootstrap_.gather([&] {
    // Waiting could deadlock: another process may have let the two start-ups in the other way
    // round.
    if (!lock_.try_lock()) {
      throw refusal("another thread is starting a communicator on NVSHMEM", "start one at a time");
    }
    if (world_.broken) throw refusal("NVSHMEM failed earlier in this process", "restart it");
    if (running() != world_.plan.has_value()) {
      throw refusal("another library in this process has started or ended NVSHMEM");
    }
    if (world_.plan) check_fit(*world_.plan);
    return world_.plan ? 1 : 0;
  });
  // Ranks can differ if the caller's all-gather failed on some of them.
  const auto odd = std::ranges::find_if(started, [&](int one) { return one != started[0]; });
  if (odd != started.end()) {
    throw StartupFailure(static_cast<int>(odd - started.begin()),
                         refusal("NVSHMEM runs on only some ranks", "restart them all").what());
  }
}

void Session::check_fit(const Plan& current) const {
  const auto refuse = [](const std::string& how,
                         const std::string& remedy = "give all its communicators the same") {
    throw refusal("a process can start NVSHMEM once, and this one runs it " + how, remedy);
  };
  if (current.group != plan_.group) refuse("for another group", "use new processes");
  if (current.ranks_per_pe != plan_.ranks_per_pe) refuse("in another topology");
  if (current.fabric != plan_.fabric) refuse("with another allow_mnnvl");
  if (!request_.nic.empty() && current.nic != plan_.nic) refuse("on another NIC");
  if (plan_.service_level && current.service_level.value_or(0) != plan_.service_level) {
    refuse("at another service level");
  }
  if (plan_.in_order && !current.in_order) {
    refuse("with relaxed ordering, which rules out eager delivery",
           concat("set ", kRelaxedOrdering, "=0"));
  }
}

void Session::join() {
  if (world_.plan) return;
  auto* const kernels = static_cast<CUlibrary>(request_.gpu->kernels());

  const Settings settings(plan_);
  world_.broken = true;  // Once it has made an id, NVSHMEM waits for the PEs that will use it.
  const std::vector<nvshmemx_uniqueid_t> ids = bootstrap_.gather([&] {
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    if (plan_.pe == 0 && library().nvshmemx_get_uniqueid(&id) != 0) {
      throw refusal("NVSHMEM cannot listen for its peers",
                    "name an interface in NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME");
    }
    return id;
  });
  const int rail = bootstrap_.rank() % plan_.ranks_per_pe;
  const auto start = [&world = world_, plan = plan_, id = ids[rail], kernels] {
    const Library& api = library();
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    api.nvshmemx_set_attr_uniqueid_args(plan.pe, plan.pes(), &id, &attributes);
    // It also reports success if it got no further than meeting its peers.
    expect(api.nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == 0 &&
               api.nvshmemx_init_status() >= NVSHMEM_STATUS_IS_INITIALIZED,
           "start");
    expect(api.nvshmemx_culibrary_init(kernels) == 0, "prepare Shuttle's kernels");
    const DeviceReader device = reader_of(kernels);
    world.ibgda = uses_ibgda(device);
    if (!world.ibgda) return;
    world.queue_pairs = copy_to_device(find_queue_pairs(device, plan.pe, plan.pes()), plan);
  };
  // Where PEs share a GPU, NVSHMEM questions MPS's control daemon, and may make a shared-memory
  // file of a fixed name. Neither is safe for several at once, so the rails take turns.
  for (int active_rail = 0; active_rail < (plan_.shared_gpu ? plan_.ranks_per_pe : 1);
       ++active_rail) {
    together("start", [start, mine = !plan_.shared_gpu || active_rail == rail] {
      if (mine) start();
    });
  }
  Plan started = plan_;
  started.in_order = !switched_on(kRelaxedOrdering, true);
  world_.plan = started;
}

QueuePairs Session::queue_pairs() const { return world_.queue_pairs; }

void Session::expect_deadlines() const {
  const auto can_poll =
      bootstrap_.gather([&] { return !plan_.rdma || world_.queue_pairs.count > 0 ? 1 : 0; });
  const auto cannot = std::ranges::find(can_poll, 0);
  if (cannot == can_poll.end()) return;
  throw StartupFailure(
      static_cast<int>(cannot - can_poll.begin()),
      concat(
          "IBGDA did not start with reliable connections, and without them a "
          "wait for a dead peer has no deadline; set SHUTTLE_NETWORK=nvshmem to accept that, or ",
          kAskWhy));
}

const Slab& Session::take(std::size_t bytes, const std::shared_ptr<void>& user) {
  Slab* slab = find_unused(bytes);
  if (slab == nullptr) {
    slab = &allocate(protocol::round_up(bytes, world_.plan.value_or(plan_).granule));
  } else {
    together("finish earlier writes", [start = slab->symmetric, bytes] {
      library().nvshmem_barrier_all();  // Every write of the last user has then landed.
      require(cudaMemsetAsync(start, 0, bytes, cudaStreamPerThread), "clear GPU memory");
      require(cudaStreamSynchronize(cudaStreamPerThread), "clear GPU memory");
    });
  }
  slab->user = user;
  return *slab;
}

/// The smallest that is large enough, and whose port every rank has closed.
Slab* Session::find_unused(std::size_t bytes) const {
  Slab* best = nullptr;
  for (Slab& slab : world_.slabs) {
    if (slab.bytes < bytes || (best != nullptr && best->bytes <= slab.bytes)) continue;
    if (std::ssize(slab.regions) != request_.topology.node_size) continue;
    const auto users = bootstrap_.gather([&] { return slab.user.use_count(); });
    if (std::ranges::max(users) == 0) best = &slab;
  }
  return best;
}

Slab& Session::allocate(std::size_t bytes) {
  PeerMapping mapping = connect(bootstrap_, request_.gpu->registrable_memory(),
                                {.segment_bytes = bytes,
                                 .cleared_bytes = bytes,
                                 .heap_bytes = 0,
                                 .allow_fabric = plan_.fabric,
                                 .timeout = request_.timeout,
                                 .together = request_.topology.node_size});
  Slab& slab = world_.slabs.emplace_back(Slab{std::move(mapping.segments), nullptr, bytes, {}});
  together("register memory", [&slab, own = slab.regions[request_.topology.local_rank()].data()] {
    slab.symmetric =
        static_cast<std::byte*>(library().nvshmemx_buffer_register_symmetric(own, slab.bytes, 0));
    expect(slab.symmetric != nullptr, "register GPU memory");
  });
  return slab;
}

/// Runs one of NVSHMEM's collective steps on every rank. `work` may refer only to the world.
void Session::together(const char* action, std::function<void()> work) {
  world_.broken = true;
  run_step(bootstrap_, action,
           std::clamp<std::chrono::nanoseconds>(request_.timeout, kMinStepTimeout, kMaxStepTimeout),
           [ordinal = plan_.ordinal, work = std::move(work)] {
             require(cudaSetDevice(ordinal), "open the GPU");
             work();
           });
  world_.broken = false;
}

bool Session::has_ibgda() const { return world_.ibgda; }

std::string Session::describe() const {
  const Plan plan = world_.plan.value_or(plan_);
  std::string means = "copies between the GPUs of one host";
  if (plan.rdma) means = world_.ibgda ? "IBGDA" : "its host proxy, without IBGDA,";
  if (plan.rdma)
    means += plan.nic.empty() ? " on the NIC that its variables name" : " on " + plan.nic;
  return concat("NVSHMEM ", library().version, " (", means, ")");
}

}  // namespace shuttle::transport::nvshmem
