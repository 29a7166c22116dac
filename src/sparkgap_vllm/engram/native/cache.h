// A cache of rows, of a fixed size, that threads share. A key belongs to one set, which forgets its least recently used
// row. A row that is being read has its place already, so no two threads read the same one.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

enum { WAYS = 32 };  // With fewer, rows that were read ahead are more often forgotten before their step.
#define BEING_READ UINT64_MAX

typedef struct {
  pthread_mutex_t lock;
  uint64_t keys[WAYS];  // 0 for none
  uint64_t used[WAYS];  // the time of the last use, or BEING_READ
  uint8_t rows[];
} Set;

typedef struct {
  uint8_t *memory;
  size_t sets, set_bytes, row_bytes;
} Cache;

typedef struct {
  Set *set;
  int way;
} Place;

typedef enum { FOUND, CLAIMED, TRY_LATER } Lookup;

static Set *set_at(const Cache *cache, size_t index) { return (Set *)(cache->memory + index * cache->set_bytes); }

// Takes all its memory at once: at most `bytes`, but one set at least.
static bool cache_open(Cache *cache, size_t bytes, size_t row_bytes) {
  size_t set_bytes = sizeof(Set) + WAYS * row_bytes, sets = bytes < set_bytes ? 1 : bytes / set_bytes;
  void *memory = mmap(0, sets * set_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (memory == MAP_FAILED) return false;
  *cache = (Cache){memory, sets, set_bytes, row_bytes};
  for (size_t index = 0; index < sets; index++) pthread_mutex_init(&set_at(cache, index)->lock, NULL);
  return true;
}

static void cache_close(Cache *cache) {
  if (cache->memory) munmap(cache->memory, cache->sets * cache->set_bytes);
}

// FOUND: the row was copied to `out`, unless that is null. CLAIMED: the caller must write the row at `place`, and
// publish it. TRY_LATER: the row is being read, or all of its set are.
static Lookup cache_find(Cache *cache, uint64_t key, uint64_t now, uint8_t *out, Place *place) {
  Set *set = set_at(cache, (key * 0x9E3779B97F4A7C15u >> 32) * cache->sets >> 32);
  pthread_mutex_lock(&set->lock);
  int way = 0;
  while (way < WAYS && set->keys[way] != key) way++;
  Lookup result = way < WAYS ? FOUND : CLAIMED;
  if (result == CLAIMED) {
    way = 0;
    for (int other = 1; other < WAYS; other++)
      if (set->used[other] < set->used[way]) way = other;
  }
  if (set->used[way] == BEING_READ) {
    result = TRY_LATER;
  } else if (result == FOUND) {
    set->used[way] = now;
    if (out) memcpy(out, set->rows + way * cache->row_bytes, cache->row_bytes);
  } else {
    set->keys[way] = key;
    set->used[way] = BEING_READ;
    *place = (Place){set, way};
  }
  pthread_mutex_unlock(&set->lock);
  return result;
}

// Where the thread that claimed a place writes its row.
static uint8_t *cache_row(const Cache *cache, Place place) { return place.set->rows + place.way * cache->row_bytes; }

// Lets other threads have the row that was written there.
static void cache_publish(Place place, uint64_t now) {
  pthread_mutex_lock(&place.set->lock);
  place.set->used[place.way] = now;
  pthread_mutex_unlock(&place.set->lock);
}
