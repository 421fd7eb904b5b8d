// Everything that may happen to a table and its servers at once, for ThreadSanitizer to watch.
// Arguments: a scratch file, and "race" for a client that touches the rows without waiting for them.
#include <cstdio>
#include <fstream>

#include "ngram/cache.cpp"
#include "ngram/file.cpp"
#include "ngram/hash.cpp"
#include "ngram/rows.cpp"
#include "ngram/server.cpp"
#include "ngram/table.cpp"

using namespace nybble::ngram;

constexpr int kRows = 1000, kWidth = 24, kTokens = 6;

void require(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "wrong: %s\n", what), std::_Exit(1);
}

uint8_t byte_of(int row, int column) { return (row >> column % 4) % 127; }

void check_row(const uint8_t* bytes, int row) {
  for (int column = 0; column < kWidth; ++column) require(bytes[column] == byte_of(row, column), "a row");
}

// Its hash makes a token's row the token itself.
struct Client {
  Flags flags;
  int32_t tokens[2][kTokens] = {}, offsets[2][2] = {{0, kTokens}, {0, kTokens}}, history[2][1] = {};
  uint8_t rows[kTokens][kWidth];
  Server server;

  explicit Client(std::shared_ptr<Table> table)
      : server(table, Hash({1, 0}, {kRows}, 0),
               {kTokens, 1, &flags, {tokens[0], offsets[0], history[0]}, {tokens[1], offsets[1], history[1]}, {rows}}) {
  }

  // Whether it was answered.
  bool ask(int turn) {
    const auto token = [](int turn, int i) { return (turn * 13 + i * 101) % kRows; };
    for (int i = 0; i < kTokens; ++i) tokens[0][i] = token(turn, i);
    server.submit();
    while (!server.wait(1ms)) continue;
    if (!server.is_ready()) return false;
    // Nobody waits for a draft, so the thread may be reading the last one.
    for (int i = 0; i < kTokens; ++i)
      std::atomic_ref(tokens[1][i]).store(token(turn + 1, i), std::memory_order_relaxed);
    server.prefetch();
    for (int i = 0; i < kTokens; ++i) check_row(rows[i], token(turn, i));
    return true;
  }
};

void gather_until_stopped(std::stop_token stop, Table* table) {
  for (int64_t turn = 0; !stop.stop_requested(); ++turn, std::this_thread::sleep_for(50us)) {
    const int64_t ids[] = {turn % kRows, turn * 13 % kRows};
    uint8_t rows[2][kWidth];
    Counts counts;
    table->gather(ids, {rows}, counts);
    check_row(rows[0], ids[0]), check_row(rows[1], ids[1]);
  }
}

// Two threads stop the server in the midst of requests, of which one may be malformed.
void serve_until_stopped(std::shared_ptr<Table> table, bool fails) {
  Client client(table);
  const auto stop_soon = [&] {
    while (client.server.stats().requests < 20 + fails && client.server.status() == kServing)
      std::this_thread::sleep_for(50us);
    client.server.stop();
  };
  const std::jthread first(stop_soon), second(stop_soon);
  int answered = 0;
  while (client.ask(answered))
    if (++answered == 20 && fails) client.offsets[0][1] = kTokens + 1;
  require(client.server.stats().requests == answered && answered >= 20, "the count of requests");
  require(client.server.status() == (fails ? kFailed : kStopped), "the status");
  require(!fails || client.server.fault().starts_with("offsets ends at 7"), "the fault");
}

int main(int count, char** arguments) {
  {
    std::ofstream file(arguments[1], std::ios::binary);
    for (int i = 0; i < kRows * kWidth; ++i) file.put(byte_of(i / kWidth, i % kWidth));
  }
  const std::vector<Shard> shards = {{arguments[1], 0, 600}, {arguments[1], 600 * kWidth, 400}};
  const auto table = std::make_shared<Table>(shards, RowFormat{RowFormat::kFp8, kWidth, {}}, 64);
  if (count > 2) {
    Client client(table);
    client.server.submit();
    std::this_thread::sleep_for(20ms);
    *const_cast<volatile uint8_t*>(client.rows[0]) = 0;
    while (!client.server.wait(1ms)) continue;
    return 0;
  }
  const std::jthread gatherer(gather_until_stopped, table.get());
  for (int round = 0; round < 8; ++round) {
    const std::jthread stopped(serve_until_stopped, table, false), failed(serve_until_stopped, table, true);
    Client(table).server.submit();  // destroyed with a request waiting
  }
  std::puts("done");
}
