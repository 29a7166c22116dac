// What the GPU and the serving thread share for one table, in pinned memory. mailbox.py mirrors it.
//
// The GPU writes `rows` and `count`, and then raises `asked`. The thread fills `out`, and then sets `served` to `asked`.
// Each side stores its number with release and loads the other's with acquire, since neither a GPU nor a Spark's ARM
// cores keep stores in order by themselves.
#pragma once

typedef struct {
  // The GPU writes these,
  long long asked, count, waited_ns, unused[13];
  // and the host these, in another cache line.
  long long served;  // negative once a read has failed
  long long limit_ns;
  int *rows;
  unsigned char *out;
  long long unused_too[12];
} Mailbox;
