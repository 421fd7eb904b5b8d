// nybble.ngram checks the arguments, and makes the arrays whose addresses arrive here.
#include "bindings.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstring>

#include "ngram/server.h"

namespace nb = nanobind;

namespace nybble {
namespace {

using namespace ngram;

// A path's bytes need not be UTF-8, which a message must be.
nb::object decoded(const char* message) {
  return nb::steal(PyUnicode_DecodeUTF8(message, std::strlen(message), "replace"));
}

void naming_paths(auto work) try { work(); } catch (const std::invalid_argument& error) {
  PyErr_SetObject(PyExc_ValueError, decoded(error.what()).ptr());
  throw nb::python_error();
}

struct SharedTable {
  std::shared_ptr<Table> table;
};

void open_table(SharedTable* self, const std::vector<std::tuple<nb::bytes, int64_t, int64_t>>& places, int kind,
                int64_t width, const std::array<float, 16>& levels, int64_t cache_rows) {
  std::vector<Shard> shards;
  for (const auto& [path, offset, rows] : places) shards.push_back({path.c_str(), offset, rows});
  const RowFormat format = {RowFormat::Kind(kind), width, levels};
  naming_paths([&] { new (self) SharedTable{std::make_shared<Table>(shards, format, cache_rows)}; });
}

void gather(const SharedTable& self, const Borrowed& ids, const Borrowed& out) {
  naming_paths([&] {
    const Unlocked unlocked;
    Counts counts;
    self.table->gather(std::span(ids.as<int64_t>(), ids.size()), {out.data, out.element == kFloat32}, counts);
  });
}

// The child of a fork has the server's memory but not its thread, so it must neither join that nor take its locks.
class OwnedServer {
 public:
  // The arrays are the flags, the request's three, the draft's three, and the rows. `owner` holds their memory.
  OwnedServer(const SharedTable& table, const Hash& hash, const std::array<Borrowed, 8>& arrays, nb::object owner)
      : owner_(std::move(owner)) {
    const auto request_buffer = [](const Borrowed* a) {
      return RequestBuffer{a[0].as<int32_t>(), a[1].as<int32_t>(), a[2].as<int32_t>()};
    };
    server_ = std::make_unique<Server>(table.table, hash,
                                       Memory{arrays[1].size(),
                                              arrays[2].size() - 1,
                                              arrays[0].as<Flags>(),
                                              request_buffer(&arrays[1]),
                                              request_buffer(&arrays[4]),
                                              {arrays[7].data, arrays[7].element == kFloat32}});
  }

  ~OwnedServer() {
    if (!is_here()) server_.release();
  }

  Server* operator->() const {
    if (!is_here())
      fail<std::runtime_error>("the server's thread stayed in the parent process; serve again after a fork");
    return server_.get();
  }

  // Returns whether it had failed.
  bool stop() {
    if (!is_here()) return false;
    const Unlocked unlocked;
    server_->stop();
    return server_->status() == kFailed;
  }

 private:
  bool is_here() const { return getpid() == process_; }

  const pid_t process_ = getpid();
  const nb::object owner_;
  std::unique_ptr<Server> server_;
};

}  // namespace

void bind_ngram(nb::module_ m) {
  nb::class_<Hash>(m, "NgramHash").def(nb::init<std::vector<int64_t>, std::vector<int64_t>, int64_t>());
  nb::class_<SharedTable>(m, "NgramTable").def("__init__", open_table).def("gather", gather);
  nb::class_<OwnedServer>(m, "NgramServer")
      .def(nb::init<const SharedTable&, const Hash&, const std::array<Borrowed, 8>&, nb::object>())
      .def("submit", [](OwnedServer& server) { server->submit(); })
      .def("prefetch", [](OwnedServer& server) { server->prefetch(); })
      .def("wait", [](OwnedServer& server, int us) { return server->wait(std::chrono::microseconds(us)); })
      .def("is_ready", [](OwnedServer& server) { return server->is_ready(); })
      .def("has_ended", [](OwnedServer& server) { return server->status() != kServing; })
      .def("fault",
           [](OwnedServer& server) {
             return server->status() == kFailed ? decoded(server->fault().c_str()) : nb::none();
           })
      .def("stop", &OwnedServer::stop)
      .def("stats", [](OwnedServer& server) {
        const Stats s = server->stats();
        return nb::make_tuple(s.requests, s.hits, s.misses, s.cold, s.prefetched, s.seconds);
      });
}

}  // namespace nybble
