/* A Linux guest's network buffers: small pages, handed out from more memory than any cache holds. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* The kernel cuts buffers from blocks of eight pages. */
enum { PAGE = 4096, BLOCK = 8 * PAGE, BLOCKS = 2048, POOL = BLOCKS * BLOCK };
/* Of TCP over IPv4, with timestamps. */
enum { TCP_HEADERS = 66, SEGMENT = 1448, LONGEST_FRAME = TCP_HEADERS + 45 * SEGMENT };

struct pool { char *start; unsigned block, taken; };

static char *map_pages(int *memory, size_t size)
{
	*memory = memfd_create("guest", 0);
	if (ftruncate(*memory, size))
		perror("no memory for the guest"), exit(1);
	char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, *memory, 0);
	if (start == MAP_FAILED)
		perror("no memory for the guest"), exit(1);
	return start;
}

static char *new_buffer(struct pool *pool, unsigned size)
{
	if (pool->taken + size > BLOCK) {
		/* It visits every block once, in an order that no prefetcher follows. */
		pool->block = (pool->block * 1365 + 887) % BLOCKS;
		pool->taken = 0;
	}
	char *buffer = pool->start + (size_t)pool->block * BLOCK + pool->taken;
	pool->taken += (size + 63) / 64 * 64;
	return buffer;
}

/* The driver sizes its mergeable buffers by the frames that it has been getting. */
static unsigned buffer_size_for(unsigned frame) { return frame > TCP_HEADERS + SEGMENT ? PAGE : 1536; }
