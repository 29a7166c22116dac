// The thread that answers the GPU's requests for rows. It is in C so that it never needs Python's lock.
#define _GNU_SOURCE

#include <semaphore.h>

#include "mailbox.h"
#include "reader.h"

enum {
  SPIN_NS = 250000000,  // after a request or a wake-up call; longer than any decode step
  NAP_SHARE = 1000,     // After that a nap lasts the idle time over this, so it delays a long step by 0.1% at most.
  LONGEST_NAP_NS = 50000000,
  KEEP_AWAKE_NS = 2000000,  // A drive that is idle for longer saves power, and the next step's reads wait for it.
};

typedef struct {
  _Atomic bool is_stopping;
  sem_t alarm;
} Server;

// Reads a sector now and then, and never waits for it.
typedef struct {
  aio_context_t queue;
  int64_t sent_ns;
  bool is_under_way;
  uint8_t *buffer;
} KeepAwake;

static void keep_awake(Reader *reader, KeepAwake *keeper, int64_t now) {
  if (!keeper->queue || now - keeper->sent_ns < KEEP_AWAKE_NS) return;
  keeper->sent_ns = now;
  struct io_event event;
  if (keeper->is_under_way && aio_collect(keeper->queue, &event, 1, false) < 1) return;
  const Column *column = reader->settings.columns;
  struct iocb request = request_for(reader, column, now % (column->stop - column->first), 0, keeper->buffer);
  keeper->is_under_way = aio_send(keeper->queue, &(struct iocb *){&request}, 1) == 1;
  reader->counters->keep_awake_reads += keeper->is_under_way;
}

// Returns whether it was woken.
static bool nap(Server *server, int64_t idle_ns) {
  int64_t end = now_ns() + (idle_ns / NAP_SHARE < LONGEST_NAP_NS ? idle_ns / NAP_SHARE : LONGEST_NAP_NS);
  return !sem_clockwait(&server->alarm, CLOCK_MONOTONIC, &(struct timespec){end / 1000000000, end % 1000000000});
}

Server *server_open(void) {
  Server *server = calloc(1, sizeof(Server));
  sem_init(&server->alarm, 0, 0);
  return server;
}

void server_close(Server *server) { free(server); }

// Tells the thread that a request is about to come.
void server_wake(Server *server) { sem_post(&server->alarm); }

void server_stop(Server *server) {
  server->is_stopping = true;
  server_wake(server);
}

// Serves a mailbox for each table, in their order, until it is stopped or a read fails.
void server_run(Server *server, Reader *reader, Mailbox *boxes, int64_t tables) {
  _Alignas(4096) uint8_t buffer[reader->slot_bytes];
  KeepAwake keeper = {.buffer = buffer};
  if (reader->settings.is_direct) aio_open(&keeper.queue, 1);  // Without it the rows only come later.
  int64_t active_ns = now_ns() - SPIN_NS;
  while (!reader->failure->code && !atomic_exchange(&server->is_stopping, false)) {
    for (int64_t table = 0; table < tables; table++) {
      Mailbox *box = &boxes[table];
      long long asked = __atomic_load_n(&box->asked, __ATOMIC_ACQUIRE);
      if (asked == box->served) continue;
      if (!reader_read(reader, table, box->rows, box->count, box->out)) break;
      __atomic_store_n(&box->served, asked, __ATOMIC_RELEASE);
      active_ns = now_ns();
    }
    int64_t now = now_ns();
    if (now - active_ns < SPIN_NS) {
      if (!sem_trywait(&server->alarm)) active_ns = now;
      keep_awake(reader, &keeper, now);
      sched_yield();
    } else if (nap(server, now - active_ns)) {
      active_ns = now_ns();
    }
  }
  aio_close(keeper.queue);
}
