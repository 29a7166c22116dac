// Reads rows of the tables through the cache, on several threads with a queue to the disk each. reader.py is its caller.
//
// The rows that a step needs are one job, which its caller works on with the helpers. Rows that a later step is likely
// to need are jobs for the helpers alone, and only fill the cache.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "aio.h"
#include "cache.h"

enum {
  SLICE = 256,  // rows that a thread takes at a time. An NVMe queue holds 1,023 reads, and a row is one or two.
  PARTS = 2,    // of a row in the original shards: its values and its scales
  POLL_NS = 2000000,  // for which a step's own thread polls the disk: waking a thread takes up to 0.4 ms on a GB10
  SHORT_READ = -1,
};

// reader.py mirrors these four structs, whose fields are all 64 bits wide.

typedef struct {
  int64_t first, stop;  // its rows of the table
  int64_t descriptors[PARTS], offsets[PARTS];  // where the parts of its first row lie
} Column;

typedef struct {
  const Column *columns;  // [tables, columns_per_table]
  int64_t columns_per_table, part_bytes[PARTS], sector, is_direct, cache_bytes, helpers;
} Settings;

typedef struct {
  _Atomic int64_t rows, cache_hits, reads, reads_waited_for, keep_awake_reads, rows_to_read_ahead;
} Counters;

typedef struct {
  _Atomic int64_t code;  // 0, an error's number, or SHORT_READ. The first failure stays, and ends all reading.
  int64_t descriptor, offset;
} Failure;

typedef struct Job {
  const int32_t *rows;  // [tokens, columns]
  uint8_t *out;         // null for rows that are read ahead
  int64_t table, count, taken;
  _Atomic int64_t done;
  struct Job *next;
} Job;

typedef struct {
  struct Reader *reader;
  pthread_t thread;
  aio_context_t queue;
  uint8_t *buffer;
} Worker;

typedef struct Reader {
  Settings settings;
  Counters *counters;
  Failure *failure;
  Cache cache;
  int64_t slot_bytes;      // of a worker's buffer for each read
  _Atomic uint64_t clock;  // counts slices, for the cache
  pthread_mutex_t lock;    // of the fields below, and of each job's `taken`
  pthread_cond_t has_work;
  Job *needed, *ahead;
  int64_t helpers_started;
  bool is_closing;
  Worker workers[];  // the caller's, then the helpers'
} Reader;

typedef struct {
  const Column *column;
  int64_t row;  // counted from the column's first
  Place place;
  uint8_t *out;
} Miss;

static int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void fail(Reader *reader, int64_t code, const struct iocb *request) {
  pthread_mutex_lock(&reader->lock);
  if (!reader->failure->code) {
    reader->failure->descriptor = request->aio_fildes;
    reader->failure->offset = request->aio_offset;
    reader->failure->code = code;
  }
  pthread_mutex_unlock(&reader->lock);
}

// A read of the whole sectors that hold these bytes. `aio_data` is how many of its bytes must come.
static struct iocb request_for(const Reader *reader, const Column *column, int64_t row, int part, uint8_t *buffer) {
  int64_t bytes = reader->settings.part_bytes[part], sector = reader->settings.sector;
  int64_t offset = column->offsets[part] + row * bytes, needed = offset % sector + bytes;
  return (struct iocb){.aio_data = needed,
                       .aio_lio_opcode = IOCB_CMD_PREAD,
                       .aio_fildes = column->descriptors[part],
                       .aio_buf = (uintptr_t)buffer,
                       .aio_nbytes = (needed + sector - 1) / sector * sector,
                       .aio_offset = offset - offset % sector};
}

// Sends the requests together, and returns whether all were read.
static bool run(Worker *worker, struct iocb **requests, long count) {
  Reader *reader = worker->reader;
  struct io_event events[SLICE * PARTS];
  long sent = 0, ended = 0, result = 0;
  while (sent < count && (result = aio_send(worker->queue, requests + sent, count - sent)) > 0) sent += result;
  if (sent < count) fail(reader, result ? -result : EAGAIN, requests[sent]);
  int64_t poll_until = worker == reader->workers ? now_ns() + POLL_NS : 0;
  while (ended < sent && (result = aio_collect(worker->queue, events + ended, sent - ended, now_ns() > poll_until)) >= 0)
    ended += result;
  if (ended < sent) fail(reader, -result, requests[0]);
  for (const struct io_event *event = events; event < events + ended; event++) {
    const struct iocb *request = (struct iocb *)(uintptr_t)event->obj;
    if (event->res < (int64_t)event->data) fail(reader, event->res < 0 ? -event->res : SHORT_READ, request);
    if (!reader->settings.is_direct) {  // On a Spark the page cache takes its memory from the GPU.
      int64_t page = getpagesize();
      posix_fadvise(request->aio_fildes, request->aio_offset / page * page, 2 * page, POSIX_FADV_DONTNEED);
    }
  }
  return !reader->failure->code;
}

// Reads the missing rows into their places in the cache, and to their `out`.
static void fetch(Worker *worker, const Miss *misses, int count, uint64_t now) {
  Reader *reader = worker->reader;
  const int64_t *part_bytes = reader->settings.part_bytes;
  struct iocb requests[SLICE * PARTS], *pointers[SLICE * PARTS];
  int parts = part_bytes[1] ? 2 : 1, reads = count * parts;
  for (int read = 0; read < reads; read++) {
    const Miss *miss = &misses[read / parts];
    requests[read] = request_for(reader, miss->column, miss->row, read % parts, worker->buffer + read * reader->slot_bytes);
    pointers[read] = &requests[read];
  }
  reader->counters->reads += reads;
  if (misses->out) reader->counters->reads_waited_for += reads;
  if (!run(worker, pointers, reads)) return;
  const struct iocb *request = requests;
  for (const Miss *miss = misses; miss < misses + count; miss++) {
    uint8_t *row = cache_row(&reader->cache, miss->place), *end = row;
    for (int part = 0; part < parts; part++, request++)
      end = mempcpy(end, (uint8_t *)(uintptr_t)request->aio_buf + request->aio_data - part_bytes[part], part_bytes[part]);
    if (miss->out) memcpy(miss->out, row, end - row);
    cache_publish(miss->place, now);
  }
}

// Does `count` rows of a job. It ends its own reads before it waits for another thread's, so none waits for ever.
static void gather(Worker *worker, const Job *job, int64_t first, int count) {
  Reader *reader = worker->reader;
  int64_t columns = reader->settings.columns_per_table, row_bytes = reader->cache.row_bytes, rows = 0, hits = 0;
  uint64_t now = ++reader->clock;
  int64_t left[SLICE];
  for (int index = 0; index < count; index++) left[index] = first + index;
  while (count && !reader->failure->code) {
    Miss misses[SLICE];
    int missed = 0, later = 0;
    for (int index = 0; index < count; index++) {
      int64_t at = left[index], row = job->rows[at];
      const Column *column = &reader->settings.columns[job->table * columns + at % columns];
      Miss miss = {column, row - column->first, .out = job->out ? job->out + at * row_bytes : NULL};
      if (row < column->first || row >= column->stop) {
        if (miss.out) memset(miss.out, 0, row_bytes);
        continue;
      }
      Lookup lookup = cache_find(&reader->cache, (job->table + 1) << 32 | row, now, miss.out, &miss.place);
      if (lookup == CLAIMED) misses[missed++] = miss;
      if (lookup == TRY_LATER) left[later++] = at;
      hits += lookup == FOUND;
      rows += lookup != TRY_LATER;
    }
    if (missed) fetch(worker, misses, missed, now);
    else if (later) usleep(20);
    count = job->out ? later : 0;  // A row that is on its way need not be read ahead.
  }
  if (job->out) {
    reader->counters->rows += rows;
    reader->counters->cache_hits += hits;
  }
}

// Takes the next slice of the job at `*list`, and does it. It is called with the lock, which it drops meanwhile.
static void work_on(Worker *worker, Job **list) {
  Reader *reader = worker->reader;
  Job *job = *list;
  int64_t first = job->taken, total = job->count, count = total - first < SLICE ? total - first : SLICE;
  bool is_ahead = !job->out;
  if ((job->taken += count) == total) *list = job->next;
  pthread_mutex_unlock(&reader->lock);
  gather(worker, job, first, count);
  if ((job->done += count) == total && is_ahead) free(job);
  pthread_mutex_lock(&reader->lock);
  if (is_ahead) reader->counters->rows_to_read_ahead -= count;
}

static void *help(void *argument) {
  Worker *worker = argument;
  Reader *reader = worker->reader;
  pthread_mutex_lock(&reader->lock);
  while (!reader->is_closing) {
    if (reader->needed || reader->ahead) work_on(worker, reader->needed ? &reader->needed : &reader->ahead);
    else pthread_cond_wait(&reader->has_work, &reader->lock);
  }
  pthread_mutex_unlock(&reader->lock);
  return NULL;
}

// Fills `out` with `count` rows of a table, and returns whether it could. One thread at a time may call this.
bool reader_read(Reader *reader, int64_t table, const int32_t *rows, int64_t count, uint8_t *out) {
  Job job = {rows, out, table, count};
  pthread_mutex_lock(&reader->lock);
  if (count) reader->needed = &job;
  if (count > SLICE) pthread_cond_broadcast(&reader->has_work);
  while (reader->needed) work_on(reader->workers, &reader->needed);
  pthread_mutex_unlock(&reader->lock);
  for (int64_t poll_until = now_ns() + POLL_NS; job.done < count;) now_ns() < poll_until ? sched_yield() : usleep(100);
  return !reader->failure->code;
}

// Has the helpers bring these rows into the cache, unless they are already a cacheful behind.
void reader_expect(Reader *reader, int64_t table, const int32_t *rows, int64_t count) {
  Job *job = count ? malloc(sizeof(Job) + count * sizeof *rows) : NULL;
  if (!job) return;
  *job = (Job){memcpy(job + 1, rows, count * sizeof *rows), NULL, table, count};
  pthread_mutex_lock(&reader->lock);
  if (reader->counters->rows_to_read_ahead < (int64_t)reader->cache.sets * WAYS) {
    Job **last = &reader->ahead;
    while (*last) last = &(*last)->next;
    *last = job;
    reader->counters->rows_to_read_ahead += count;
    pthread_cond_broadcast(&reader->has_work);
  } else {
    free(job);
  }
  pthread_mutex_unlock(&reader->lock);
}

void reader_close(Reader *reader) {
  pthread_mutex_lock(&reader->lock);
  reader->is_closing = true;
  pthread_cond_broadcast(&reader->has_work);
  pthread_mutex_unlock(&reader->lock);
  for (int index = 1; index <= reader->helpers_started; index++) pthread_join(reader->workers[index].thread, NULL);
  for (int index = 0; index <= reader->settings.helpers; index++) {
    aio_close(reader->workers[index].queue);
    free(reader->workers[index].buffer);
  }
  for (Job *job; (job = reader->ahead); free(job)) reader->ahead = job->next;
  cache_close(&reader->cache);
  free(reader);
}

static int start_worker(Reader *reader, Worker *worker) {
  worker->reader = reader;
  int error = posix_memalign((void **)&worker->buffer, getpagesize(), SLICE * PARTS * reader->slot_bytes);
  if (!error) error = -aio_open(&worker->queue, SLICE * PARTS);
  if (error || worker == reader->workers || (error = pthread_create(&worker->thread, NULL, help, worker))) return error;
  pthread_setname_np(worker->thread, "engram-reader");
  reader->helpers_started++;
  return 0;
}

// The caller keeps the columns, the counters and the failure until `reader_close`. Returns null and sets errno if it fails.
Reader *reader_open(const Settings *settings, Counters *counters, Failure *failure) {
  Reader *reader = calloc(1, sizeof(Reader) + (1 + settings->helpers) * sizeof(Worker));
  if (!reader) return NULL;
  int64_t sector = settings->sector;
  *reader = (Reader){*settings, counters, failure, .lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER};
  reader->slot_bytes = ((settings->part_bytes[0] + sector - 1) / sector + 1) * sector;  // A row may cross a sector's end.
  int error = cache_open(&reader->cache, settings->cache_bytes, settings->part_bytes[0] + settings->part_bytes[1]) ? 0 : errno;
  for (int index = 0; !error && index <= settings->helpers; index++) error = start_worker(reader, &reader->workers[index]);
  if (!error) return reader;
  reader_close(reader);
  errno = error;
  return NULL;
}
