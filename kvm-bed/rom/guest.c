/*
 * A guest that is all firmware, because no ordinary one boots under the emulated host's KVM. It drives a
 * legacy virtio NIC, with one frame to a page of its swap area, and takes orders from a mailbox in its RAM.
 */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

enum { PAGE = 4096, HEADER = 12, RING = 256, NIC_SLOT = 3, AREA_SLOT = 4, PORTS = 0xc000 };
enum { FEATURES = PORTS + 4, RING_PAGE = PORTS + 8, SELECT = PORTS + 14, NOTIFY = PORTS + 16, STATUS = PORTS + 18 };
enum { MERGEABLE = 1 << 15, DEVICE_WRITES = 2, NO_INTERRUPT = 1 };
enum { POST = 1, SEND, RECEIVE };

struct mailbox {
	u32 order;		/* 0 once it is carried out */
	u32 self, peer;		/* the last byte of each address, and what each fills its pages with */
	u32 frames, len, seed;
	u32 wrong;		/* out: bytes and lengths that differ from what was sent */
	u32 foreign;		/* out: bytes outside frames that are neither zero nor this guest's */
};

struct ring {
	struct { u32 address, high, len; u16 flags, next; } descriptors[RING];
	struct { u16 flags, index, entries[RING]; } available __attribute__((aligned(PAGE)));
	struct { u16 flags, index; struct { u32 id, len; } entries[RING]; } used __attribute__((aligned(PAGE)));
};

#define MAILBOX ((volatile struct mailbox *)0x10000)
#define RX ((volatile struct ring *)0x20000)
#define TX (RX + 1)
#define RX_PAGES ((volatile u8 *)0xe0000000)
#define TX_PAGES (RX_PAGES + RING * PAGE)
#define OUT(type, port, value) __asm__ volatile("out %0, %1" : : "a"((type)(value)), "d"((u16)(port)) : "memory")

static void configure(u32 slot, u32 offset, u32 value)
{
	OUT(u32, 0xcf8, 1u << 31 | slot << 11 | offset);
	OUT(u32, 0xcfc, value);
}

static void start_devices(void)
{
	configure(AREA_SLOT, 0x18, (u32)RX_PAGES);
	configure(AREA_SLOT, 4, 2);
	configure(NIC_SLOT, 0x10, PORTS);
	configure(NIC_SLOT, 4, 5);
	OUT(u8, STATUS, 3);
	OUT(u32, FEATURES, MERGEABLE);
	for (u32 queue = 0; queue < 2; queue++) {
		RX[queue].available.flags = NO_INTERRUPT;
		OUT(u16, SELECT, queue);
		OUT(u32, RING_PAGE, (u32)&RX[queue] / PAGE);
	}
	OUT(u8, STATUS, 7);
}

/* Byte `at` of frame `number`. */
static u8 frame_byte(const struct mailbox *job, u32 from, u32 to, u32 number, u32 at)
{
	if (at < 12)
		return at % 6 == 0 ? 2 : at == 5 ? to : at == 11 ? from : 0;
	return at == 12 ? 0x88 : at == 13 ? 0xb5 : (at + job->seed * 64 + number) * 2654435761u >> 25;
}

static void fill(volatile u8 *pages, u32 len, u8 byte)
{
	for (u32 at = 0; at < len; at += 4)
		*(volatile u32 *)(pages + at) = byte * 0x01010101u;
}

static u32 count_foreign(volatile u8 *bytes, u32 len, u8 own)
{
	u32 count = 0;

	while (len--)
		count += bytes[len] != 0 && bytes[len] != own;
	return count;
}

/* Shows the device `count` buffers at once, so that they are one batch. */
static void offer(volatile struct ring *ring, volatile u8 *pages, u32 count, u32 stride, u32 len, u16 flags)
{
	for (u32 i = 0; i < count; i++) {
		ring->descriptors[i].address = (u32)pages + i * stride;
		ring->descriptors[i].len = len;
		ring->descriptors[i].flags = flags;
		ring->available.entries[(ring->available.index + i) % RING] = i;
	}
	ring->available.index += count;
	OUT(u16, NOTIFY, ring - RX);
}

static void await_all(volatile struct ring *ring)
{
	while (ring->used.index != ring->available.index)
		;
}

static void send(struct mailbox *job, u32 stride)
{
	fill(TX_PAGES, job->frames * stride, job->self);
	for (u32 number = 0; number < job->frames; number++) {
		volatile u8 *buffer = TX_PAGES + number * stride;

		fill(buffer, HEADER, 0);
		for (u32 at = 0; at < job->len; at++)
			buffer[HEADER + at] = frame_byte(job, job->self, job->peer, number, at);
	}
	offer(TX, TX_PAGES, job->frames, stride, HEADER + job->len, 0);
	await_all(TX);
	job->foreign = count_foreign(TX_PAGES, job->frames * stride, job->self);
}

static void receive(struct mailbox *job, u32 stride)
{
	u32 pages = stride / PAGE, end = HEADER + job->len;
	u16 entry = RX->available.index - job->frames * pages;

	await_all(RX);
	for (u32 number = 0; number < job->frames; number++) {
		volatile u8 *buffer = RX_PAGES + number * stride;
		u32 len = 0;

		for (u32 page = 0; page < pages; page++)
			len += RX->used.entries[entry++ % RING].len;
		job->wrong += len != end;
		for (u32 at = 0; at < HEADER; at++)
			job->wrong += buffer[at] != (at == 10 ? pages : 0);
		for (u32 at = 0; at < job->len; at++)
			job->wrong += buffer[HEADER + at] != frame_byte(job, job->peer, job->self, number, at);
		job->foreign += count_foreign(buffer + end, stride - end, job->self);
	}
}

/* Called by start.S. */
void serve(void);

void serve(void)
{
	start_devices();
	for (;;) {
		while (!MAILBOX->order)
			;
		struct mailbox job = *MAILBOX;
		u32 stride = (HEADER + job.len + PAGE - 1) / PAGE * PAGE;

		job.wrong = job.foreign = 0;
		if (job.order == POST) {
			fill(RX_PAGES, job.frames * stride, job.self);
			offer(RX, RX_PAGES, job.frames * stride / PAGE, PAGE, PAGE, DEVICE_WRITES);
		} else if (job.order == SEND) {
			send(&job, stride);
		} else {
			receive(&job, stride);
		}
		MAILBOX->wrong = job.wrong;
		MAILBOX->foreign = job.foreign;
		MAILBOX->order = 0;
	}
}
