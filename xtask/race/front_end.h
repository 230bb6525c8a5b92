/* The VMM's side of a vhost-user connection, for the race's guests. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "ring.h"

static void say(int fd, uint32_t request, const void *body, uint32_t size, int pass)
{
	uint32_t head[3] = { request, 1, size };
	struct iovec iov[2] = { { head, 12 }, { (void *)body, size } };
	char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct msghdr h = { .msg_iov = iov, .msg_iovlen = 2 };
	if (pass >= 0) {
		h.msg_control = control, h.msg_controllen = sizeof control;
		*CMSG_FIRSTHDR(&h) = (struct cmsghdr){ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA(CMSG_FIRSTHDR(&h)), &pass, sizeof pass);
	}
	if (sendmsg(fd, &h, 0) < 0)
		perror("send"), exit(1);
}

static uint64_t features(int fd)
{
	struct __attribute__((packed)) { uint32_t head[3]; uint64_t value; } reply;
	say(fd, GET_FEATURES, NULL, 0, -1);
	if (recv(fd, &reply, 20, MSG_WAITALL) != 20)
		perror("recv"), exit(1);
	return reply.value;
}

/* Where no switch listens at the path, it waits for one to connect there. */
static int meet_switch(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	strncpy(address.sun_path, path, sizeof address.sun_path - 1);
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);
	if (!connect(fd, (void *)&address, sizeof address))
		return fd;
	if (bind(fd, (void *)&address, sizeof address) || listen(fd, 1) || (fd = accept(fd, NULL, NULL)) < 0)
		perror(path), exit(1);
	return fd;
}

/* Shares one region of memory, and returns those of the wanted features that the switch has. */
static uint64_t negotiate(int fd, uint64_t wanted, int memory, const char *base, uint64_t size)
{
	uint64_t none = 0;
	say(fd, SET_OWNER, NULL, 0, -1);
	uint64_t agreed = features(fd) & (wanted | F_VERSION_1 | F_PROTOCOL_FEATURES);
	if (agreed & F_PROTOCOL_FEATURES)
		say(fd, SET_PROTOCOL_FEATURES, &none, 8, -1);
	say(fd, SET_FEATURES, &agreed, 8, -1);
	say(fd, SET_MEM_TABLE, (uint64_t[]){ 1, 0, size, (uint64_t)base, 0 }, 40, memory);
	return agreed;
}

/* Returns the ring's kick. */
static int start_ring(int fd, uint64_t agreed, uint32_t number, const struct ring *ring, int call)
{
	uint64_t index = number;
	uint64_t where[] = { number, (uint64_t)ring->desc, (uint64_t)ring->used, (uint64_t)ring->avail, 0 };
	int kick = eventfd(1, EFD_NONBLOCK);
	say(fd, SET_VRING_CALL, &index, 8, call);
	say(fd, SET_VRING_NUM, (uint32_t[]){ number, ring->num }, 8, -1);
	say(fd, SET_VRING_BASE, (uint32_t[]){ number, 0 }, 8, -1);
	say(fd, SET_VRING_ADDR, where, sizeof where, -1);
	say(fd, SET_VRING_KICK, &index, 8, kick);
	if (agreed & F_PROTOCOL_FEATURES)
		say(fd, SET_VRING_ENABLE, (uint32_t[]){ number, 1 }, 8, -1);
	return kick;
}

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}
