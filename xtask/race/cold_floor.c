/* The floor for the Linux-like guest: bare copies between buffers like its own, with no rings, no checks and no
 * interrupts. It tries the C library's copy and one with non-temporal stores, and reports the faster.
 *
 * It reads the guest's lines "SIZE MILLISECONDS ..." on stdin, and answers each with "MPPS 0 0".
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "pages.h"

enum { NET_HDR = 12, LINE = 64, FRAMES_AT_ONCE = 32 };

typedef void copier(char *to, const char *from, size_t size);

static void plain_copy(char *to, const char *from, size_t size) { memcpy(to, from, size); }

#if defined(__AVX2__) && !defined(__CHECKER__)
#include <immintrin.h>

/* Buffers start on a line, and the bytes after a frame's end are spare. */
static void streaming_copy(char *to, const char *from, size_t size)
{
	for (size_t at = 0; at < size; at += LINE) {
		__builtin_prefetch(from + at + 1024);
		_mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
		_mm256_stream_si256((void *)(to + at + 32), _mm256_loadu_si256((const void *)(from + at + 32)));
	}
}
#else
#define streaming_copy plain_copy
#endif

static double rate_of(copier *copy, struct pool *sender, struct pool *receiver, unsigned size, double seconds)
{
	unsigned room = buffer_size_for(size);
	uint64_t frames = 0;
	clock_t start = clock(), spent;
	do {
		for (int n = 0; n < FRAMES_AT_ONCE * (size > PAGE ? 1 : 64); n++, frames++)
			for (unsigned left = NET_HDR + size, piece; left; left -= piece) {
				piece = left < room ? left : room;
				copy(new_buffer(receiver, room), new_buffer(sender, piece), piece);
			}
		__atomic_thread_fence(__ATOMIC_SEQ_CST);
		spent = clock() - start;
	} while (spent < seconds * CLOCKS_PER_SEC);
	return frames * (double)CLOCKS_PER_SEC / spent / 1e6;
}

int main(void)
{
	int memory;
	char *pages = map_pages(&memory, 2 * POOL);
	struct pool sender = { .start = pages }, receiver = { .start = pages + POOL };
	unsigned size, ms;
	puts("ready"), fflush(stdout);
	while (scanf("%u %u%*[^\n]", &size, &ms) == 2) {
		double plain = rate_of(plain_copy, &sender, &receiver, size, ms / 2e3);
		double streaming = rate_of(streaming_copy, &sender, &receiver, size, ms / 2e3);
		printf("%f 0 0\n", plain > streaming ? plain : streaming), fflush(stdout);
	}
}
