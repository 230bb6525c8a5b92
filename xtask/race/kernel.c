/* Two guests in one process, with the habits of Linux's virtio-net driver: cold buffers in small pages, checksum and
 * segmentation offloads, indirect tables, mergeable receive buffers, event indices, and sleep between interrupts.
 *
 * A client sends numbered TCP frames to a server. The server acknowledges those that are to be segmented, and every
 * one if only one is in flight. With "touch", the client writes every byte and the server reads it.
 *
 * usage: kernel SOCKET_A SOCKET_B [touch], then lines "SIZE MILLISECONDS WINDOW REST_US" on stdin.
 * Each is answered with "MPPS LOST WRONG TRIP_US". With a rest before each frame, TRIP_US is the median time to its answer.
 */
#define _GNU_SOURCE
#include <sys/epoll.h>
#include <sys/prctl.h>

#include "front_end.h"
#include "pages.h"

enum { SLOTS = 256, RING_AREA = 16 * PAGE, MEMORY = 2 * (RING_AREA + POOL), TABLE_ENTRIES = 4 };
enum { POLL_BUDGET = 64, SEND_BUFFER = 256 << 10, MOST_TRIPS = 1 << 14 };
enum { NEEDS_CSUM = 1, GSO_TCPV4 = 1, IP_AT = 14, TCP_AT = 34, NUMBER_AT = TCP_AT + 4 };

#define WANTED (F_CSUM | F_GUEST_CSUM | F_GUEST_TSO4 | F_HOST_TSO4 | F_MRG_RXBUF | F_INDIRECT_DESC | F_EVENT_IDX)

struct net_header { uint8_t flags, gso_type; uint16_t hdr_len, gso_size, csum_start, csum_offset, buffers; };

struct queue {
	struct ring ring;
	struct pool pool;
	struct desc (*tables)[TABLE_ENTRIES];
	/* The free descriptors are a list, and the last one freed is the first one used. */
	uint16_t next_free[SLOTS], first_free, free;
	uint16_t offered, announced, seen;
	int kick;
};

struct guest {
	struct queue rx, tx;
	char *base;
	uint8_t headers[TCP_HEADERS];
	unsigned buffer_size;
	uint32_t sent, expected;
};

struct load { unsigned size, window, rest_us; };

static struct guest client, server;
static uint64_t lost, wrong;
static int interrupts, touches;

static void add_buffer(struct queue *q, struct desc desc)
{
	uint16_t id = q->first_free;
	q->first_free = q->next_free[id];
	q->free--;
	q->ring.desc[id] = desc;
	q->ring.avail->ring[q->offered % SLOTS] = id;
	__atomic_store_n(&q->ring.avail->idx, ++q->offered, __ATOMIC_RELEASE);
}

static void kick_if_asked(struct queue *q)
{
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	uint16_t asked_at = __atomic_load_n((uint16_t *)(q->ring.used->ring + SLOTS), __ATOMIC_RELAXED);
	if ((uint16_t)(asked_at - q->announced) < (uint16_t)(q->offered - q->announced))
		eventfd_write(q->kick, 1);
	q->announced = q->offered;
}

static int is_pending(const struct queue *q) { return q->seen != __atomic_load_n(&q->ring.used->idx, __ATOMIC_ACQUIRE); }

static struct used_elem get_buffer(struct queue *q)
{
	struct used_elem used = q->ring.used->ring[q->seen++ % SLOTS];
	q->next_free[used.id] = q->first_free;
	q->first_free = used.id;
	q->free++;
	return used;
}

static void post_buffers(struct guest *g)
{
	while (g->rx.free)
		add_buffer(&g->rx, (struct desc){ new_buffer(&g->rx.pool, g->buffer_size) - g->base, g->buffer_size, DESC_WRITE, 0 });
	kick_if_asked(&g->rx);
}

static void boot(struct guest *g, const char *path, uint8_t self, uint8_t peer)
{
	int fd = meet_switch(path), memory;
	g->base = map_pages(&memory, MEMORY);
	uint64_t agreed = negotiate(fd, WANTED, memory, g->base, MEMORY);
	if (WANTED & ~agreed)
		printf("the switch lacks features %#llx\n", WANTED & ~agreed), exit(1);
	for (uint32_t number = 0; number < 2; number++) {
		struct queue *q = number ? &g->tx : &g->rx;
		char *area = g->base + number * (MEMORY / 2);
		q->ring = (struct ring){ SLOTS, (void *)area, (void *)(area + PAGE), (void *)(area + 2 * PAGE) };
		q->tables = (void *)(area + 4 * PAGE);
		q->pool.start = area + RING_AREA;
		for (q->free = 0; q->free < SLOTS; q->free++)
			q->next_free[q->free] = q->free + 1;
		int call = eventfd(0, EFD_NONBLOCK);
		epoll_ctl(interrupts, EPOLL_CTL_ADD, call, &(struct epoll_event){ .events = EPOLLIN | EPOLLET });
		q->kick = start_ring(fd, agreed, number, &q->ring, call);
	}
	features(fd);

	const uint8_t ethernet[] = { 2, 0, 0, 0, 0, peer, 2, 0, 0, 0, 0, self, 8, 0 };
	const uint8_t ip[] = { 0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, 6, 0, 0, 198, 51, 100, self, 198, 51, 100, peer };
	const uint8_t tcp[] = { 20, self, 20, peer, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 0x10, 0xff, 0xff };
	memcpy(g->headers, ethernet, sizeof ethernet);
	memcpy(g->headers + IP_AT, ip, sizeof ip);
	memcpy(g->headers + TCP_AT, tcp, sizeof tcp);
	g->buffer_size = buffer_size_for(TCP_HEADERS);
	post_buffers(g);
}

static int is_segmented(unsigned size) { return size > TCP_HEADERS + SEGMENT; }

static char *payload(char *at, unsigned size, uint32_t number) { return touches ? memset(at, (uint8_t)number, size) : at; }

static int is_payload(const char *at, unsigned size, uint32_t number)
{
	return !touches || !size || ((uint8_t)*at == (uint8_t)number && !memcmp(at, at + 1, size - 1));
}

static void send_frame(struct guest *g, unsigned size)
{
	struct queue *q = &g->tx;
	while (is_pending(q))
		get_buffer(q);
	if (!q->free)
		puts("the switch gives no transmit buffer back"), exit(1);

	uint32_t number = g->sent++;
	unsigned linear = is_segmented(size) ? TCP_HEADERS : size;
	char *head = new_buffer(&q->pool, NET_HDR + linear), *frame = head + NET_HDR;
	struct net_header header = { .flags = NEEDS_CSUM, .csum_start = TCP_AT, .csum_offset = 16 };
	if (is_segmented(size))
		header.gso_type = GSO_TCPV4, header.hdr_len = TCP_HEADERS, header.gso_size = SEGMENT;
	memcpy(head, &header, NET_HDR);
	memcpy(frame, g->headers, TCP_HEADERS);
	frame[IP_AT + 2] = (size - IP_AT) >> 8;
	frame[IP_AT + 3] = size - IP_AT;
	memcpy(frame + NUMBER_AT, &number, sizeof number);
	payload(frame + TCP_HEADERS, linear - TCP_HEADERS, number);

	struct desc desc = { head - g->base, NET_HDR + linear, 0, 0 };
	if (linear < size) {
		struct desc *table = q->tables[q->first_free];
		unsigned entries = 1;
		table[0] = desc;
		for (unsigned at = linear; at < size; at += BLOCK, entries++) {
			unsigned piece = size - at < BLOCK ? size - at : BLOCK;
			table[entries - 1].flags = DESC_NEXT;
			table[entries - 1].next = entries;
			table[entries] = (struct desc){ payload(new_buffer(&q->pool, piece), piece, number) - g->base, piece, 0, 0 };
		}
		desc = (struct desc){ (char *)table - g->base, entries * sizeof *table, DESC_INDIRECT, 0 };
	}
	add_buffer(q, desc);
	kick_if_asked(q);
}

/* Says whether it was the frame that it should be. */
static int receive_frame(struct guest *g, unsigned size)
{
	struct used_elem used = get_buffer(&g->rx);
	const char *head = g->base + g->rx.ring.desc[used.id].addr;
	struct net_header header;
	uint32_t number;
	memcpy(&header, head, NET_HDR);
	memcpy(&number, head + NET_HDR + NUMBER_AT, sizeof number);
	unsigned total = used.len, skipped = number - g->expected;
	int is_right = total >= NET_HDR + TCP_HEADERS && is_payload(head + NET_HDR + TCP_HEADERS, total - NET_HDR - TCP_HEADERS, number);
	while (header.buffers-- > 1) {
		used = get_buffer(&g->rx);
		total += used.len;
		is_right &= is_payload(g->base + g->rx.ring.desc[used.id].addr, used.len, number);
	}
	if (!is_right || total != NET_HDR + size || skipped > SLOTS)
		return wrong++, 0;
	lost += skipped;
	g->expected = number + 1;
	return 1;
}

/* As NAPI polls. Returns how many frames came. */
static unsigned poll_guest(struct guest *g, unsigned size, int acknowledges)
{
	unsigned frames = 0;
	for (; frames < POLL_BUDGET && is_pending(&g->rx); frames++)
		if (receive_frame(g, size) && acknowledges)
			send_frame(g, TCP_HEADERS);
	if (g->rx.free > SLOTS / 2)
		post_buffers(g);
	return frames;
}

static void halt(void)
{
	struct epoll_event events[4];
	client.rx.ring.avail->ring[SLOTS] = client.rx.seen;
	server.rx.ring.avail->ring[SLOTS] = server.rx.seen;
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	if (!is_pending(&client.rx) && !is_pending(&server.rx))
		epoll_wait(interrupts, events, 4, 50);
}

static unsigned under_way(void) { return client.sent - server.expected + server.sent - client.expected; }

static int by_value(const void *one, const void *other)
{
	double difference = *(const double *)one - *(const double *)other;
	return (difference > 0) - (difference < 0);
}

/* Returns the server's rate in Mpps. */
static double run(struct load load, double seconds, double *trip_us)
{
	static double trips[MOST_TRIPS];
	unsigned timed = 0, window = load.window < SEND_BUFFER / load.size ? load.window : SEND_BUFFER / load.size;
	uint32_t first = server.expected;
	double start = now(), stop = start + seconds, time, asked_at = 0;
	/* What is under way at the stop gets a while to arrive. */
	while ((time = now()) < stop + (under_way() ? 0.3 : 0)) {
		if (load.rest_us && !under_way()) {
			if (asked_at && timed < MOST_TRIPS)
				trips[timed++] = (time - asked_at) * 1e6;
			usleep(load.rest_us);
			asked_at = now();
		}
		unsigned work = 0;
		for (; time < stop && work < POLL_BUDGET && under_way() < window; work++)
			send_frame(&client, load.size);
		work += poll_guest(&server, load.size, load.window == 1 || is_segmented(load.size));
		work += poll_guest(&client, TCP_HEADERS, 0);
		if (!work)
			halt();
	}
	qsort(trips, timed, sizeof *trips, by_value);
	*trip_us = timed ? trips[timed / 2] : 0;
	double rate = (server.expected - first) / (time - start) / 1e6;
	lost += under_way();
	server.expected = client.sent;
	client.expected = server.sent;
	return rate;
}

int main(int argc, char **argv)
{
	struct load load;
	unsigned ms;
	double trip_us;
	if (argc < 3)
		return 2;
	touches = argc > 3;
	interrupts = epoll_create1(0);
	prctl(PR_SET_TIMERSLACK, 1);
	boot(&client, argv[1], 1, 2);
	boot(&server, argv[2], 2, 1);
	puts("ready"), fflush(stdout);
	while (scanf("%u %u %u %u", &load.size, &ms, &load.window, &load.rest_us) == 4) {
		if (load.size < TCP_HEADERS || load.size > LONGEST_FRAME)
			return printf("a frame has %d to %d bytes\n", TCP_HEADERS, LONGEST_FRAME), 2;
		server.buffer_size = buffer_size_for(load.size);
		/* Before anything counts, the switch learns both addresses and takes its page faults. */
		if (!server.sent) {
			send_frame(&server, TCP_HEADERS);
			run((struct load){ LONGEST_FRAME, SLOTS, 0 }, 0.4, &trip_us);
		}
		run(load, 0.01, &trip_us);
		lost = wrong = 0;
		double rate = run(load, ms / 1e3, &trip_us);
		printf("%f %lu %lu %f\n", rate, lost, wrong, trip_us), fflush(stdout);
	}
}
