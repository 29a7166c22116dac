// Linux's asynchronous I/O, by its system calls. io_uring would do as well, but Docker's default seccomp profile forbids
// it. libaio is only these calls under other names, and an engine's image may lack it.
#pragma once

#include <errno.h>
#include <linux/aio_abi.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// These return minus the error's number if they fail.

static long aio_open(aio_context_t *queue, long depth) { return syscall(SYS_io_setup, depth, queue) < 0 ? -errno : 0; }

// Returns how many of the requests were sent, which may be fewer than all.
static long aio_send(aio_context_t queue, struct iocb **requests, long count) {
  long sent = syscall(SYS_io_submit, queue, count, requests);
  return sent < 0 ? -errno : sent;
}

// Returns how many reads have ended, of `count` at most.
static long aio_collect(aio_context_t queue, struct io_event *events, long count, bool wait) {
  struct timespec at_once = {0};
  long ended = syscall(SYS_io_getevents, queue, wait ? count : 0L, count, events, wait ? NULL : &at_once);
  return ended >= 0 ? ended : errno == EINTR ? 0 : -errno;
}

// Waits for the reads that are under way, so their buffers can be freed afterwards.
static void aio_close(aio_context_t queue) {
  if (queue) syscall(SYS_io_destroy, queue);
}
