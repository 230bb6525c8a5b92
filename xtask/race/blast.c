/* A front end so light that the switch is the bottleneck: two split-ring ports that send numbered
 * frames to each other. It writes the first cache line of every frame and checks the length and number
 * of every frame that arrives, and the last byte of a sample.
 *
 * usage: blast SOCKET_A SOCKET_B, then lines "SIZE MILLISECONDS WINDOW" on stdin.
 * Each line is answered with "MPPS LOST WRONG".
 */
#define _GNU_SOURCE
#include <sys/mman.h>

#include "front_end.h"

enum { SLOTS = 256, STRIDE = 2112, PAD = 64 - NET_HDR, MEMORY = 2 << 20, NUMBER_AT = 16, PAGE = 4096 };

struct queue { struct ring ring; char *buffers; uint16_t avail, used; int kick; };
struct port { struct queue rx, tx; uint32_t sent, expected; };
static uint64_t arrived, lost, wrong;

static char *buffer(struct queue *q, uint16_t n) { return q->buffers + n % SLOTS * STRIDE + PAD; }

static void attach(struct port *p, const char *path)
{
	int fd = meet_switch(path), memory = memfd_create("guest", MFD_HUGETLB);
	if (ftruncate(memory, MEMORY))
		perror(path), exit(1);
	char *base = mmap(NULL, MEMORY, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, memory, 0);
	if (base == MAP_FAILED)
		perror("no huge page for the guest"), exit(1);
	uint64_t agreed = negotiate(fd, F_MRG_RXBUF, memory, base, MEMORY);
	for (uint32_t i = 0; i < 2; i++) {
		struct queue *q = i ? &p->tx : &p->rx;
		char *half = base + i * MEMORY / 2;
		q->ring = (struct ring){ SLOTS, (void *)half, (void *)(half + PAGE), (void *)(half + 2 * PAGE) };
		q->buffers = half + 4 * PAGE;
		for (int n = 0; n < SLOTS; n++) {
			q->ring.desc[n] = (struct desc){ buffer(q, n) - base, 2048, i ? 0 : DESC_WRITE, 0 };
			q->ring.avail->ring[n] = n;
		}
		q->ring.avail->flags = AVAIL_NO_INTERRUPT;
		q->ring.avail->idx = q->avail = i ? 0 : SLOTS;
		q->kick = start_ring(fd, agreed, i, &q->ring, eventfd(0, EFD_NONBLOCK));
	}
	features(fd);
}

static void publish(struct queue *q)
{
	__atomic_store_n(&q->ring.avail->idx, q->avail, __ATOMIC_SEQ_CST);
	if (!(__atomic_load_n(&q->ring.used->flags, __ATOMIC_SEQ_CST) & USED_NO_NOTIFY))
		eventfd_write(q->kick, 1);
}

static void pump(struct port *from, struct port *to, unsigned size, unsigned window)
{
	struct queue *rx = &to->rx, *tx = &from->tx;
	uint16_t n = __atomic_load_n(&rx->ring.used->idx, __ATOMIC_ACQUIRE) - rx->used;
	for (uint16_t i = 0; i < n; i++)
		__builtin_prefetch(buffer(rx, rx->used + i) + NET_HDR);
	for (uint16_t i = 0; i < n; i++, rx->used++) {
		struct used_elem e = rx->ring.used->ring[rx->used % SLOTS];
		char *frame = buffer(rx, e.id) + NET_HDR;
		uint32_t ahead = *(uint32_t *)(frame + NUMBER_AT) - to->expected;
		if (e.id != rx->used % SLOTS || e.len != size + NET_HDR || ahead > SLOTS ||
		    (rx->used % 61 == 0 && frame[size - 1] != (char)size)) {
			wrong++;
			continue;
		}
		lost += ahead, arrived++, to->expected += ahead + 1;
	}
	if (n)
		rx->avail += n, publish(rx);

	unsigned burst = window < 32 ? window : 32;
	if (!window || from->sent - to->expected + burst > window)
		return;
	if ((uint16_t)(tx->avail - tx->used) + burst > SLOTS)
		tx->used = __atomic_load_n(&tx->ring.used->idx, __ATOMIC_ACQUIRE);
	if ((uint16_t)(tx->avail - tx->used) + burst > SLOTS)
		return;
	for (unsigned i = 0; i < burst; i++)
		*(uint32_t *)(buffer(tx, tx->avail++) + NET_HDR + NUMBER_AT) = from->sent++;
	publish(tx);
}

static double run(struct port *p, unsigned size, double seconds, unsigned window)
{
	double start = now(), end;
	uint64_t before = arrived;
	do
		for (int i = 0; i < 64; i++)
			pump(p, p + 1, size, window), pump(p + 1, p, size, window);
	while ((end = now()) < start + seconds);
	return (arrived - before) / (end - start) / 1e6;
}

int main(int argc, char **argv)
{
	static struct port p[2];
	unsigned size, ms, window;
	if (argc != 3)
		return 2;
	attach(p, argv[1]), attach(p + 1, argv[2]);
	puts("ready"), fflush(stdout);
	while (scanf("%u %u %u", &size, &ms, &window) == 3) {
		for (int i = 0; i < 2; i++)
			for (int n = 0; n < SLOTS; n++) {
				char *frame = buffer(&p[i].tx, n) + NET_HDR;
				memset(frame, size, size);
				memcpy(frame, (uint8_t[]){ 2, 0, 0, 0, 0, 2 - i, 2, 0, 0, 0, 0, 1 + i, 0x88, 0xb5 }, 14);
				p[i].tx.ring.desc[n].len = size + NET_HDR;
			}
		lost = wrong = 0;
		run(p, size, 0.01, window);
		double rate = run(p, size, ms / 1e3, window);
		for (int i = 0; i < 100 && (p[0].sent != p[1].expected || p[1].sent != p[0].expected); i++)
			run(p, size, 0.002, 0);
		for (int i = 0; i < 2; i++)
			lost += p[i].sent - p[1 - i].expected, p[1 - i].expected = p[i].sent;
		printf("%f %lu %lu\n", rate, lost, wrong), fflush(stdout);
	}
}
