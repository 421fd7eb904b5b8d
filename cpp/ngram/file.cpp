#include "ngram/file.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "ngram/hash.h"

namespace nybble::ngram {
namespace {

[[noreturn]] void unreadable(const std::string& path) {
  refuse(path, " cannot be read: ", std::generic_category().message(errno));
}

}  // namespace

File::File(std::string path) : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) unreadable(path_);
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);  // hashed rows have no use for their neighbors
}

File::~File() { close(descriptor_); }

bool File::read_or_request(int64_t offset, std::span<uint8_t> bytes) {
  if (can_try_) {
    const iovec target = {bytes.data(), bytes.size()};
    const ssize_t count = preadv2(descriptor_, &target, 1, offset, RWF_NOWAIT);
    if (count == std::ssize(bytes)) return true;
    if (count < 0 && errno != EAGAIN && errno != EINTR) can_try_ = false;
  }
  posix_fadvise(descriptor_, offset, bytes.size(), POSIX_FADV_WILLNEED);
  return false;
}

void File::read(int64_t offset, std::span<uint8_t> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count > 0)
      offset += count, bytes = bytes.subspan(count);
    else if (!count)
      refuse(path_, " was truncated after it was opened: it ends before byte ", offset + bytes.size());
    else if (errno != EINTR)
      unreadable(path_);
  }
}

}  // namespace nybble::ngram
