// One set of socket cases, to be run with and without vuswitch-guest. Each case prints what it has seen.
//   socket-cases serve PORT | socket-cases ADDRESS PORT [CASE [COUNT]]
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define LONG_STREAM (3L << 20)
#define PERIOD 65521
#define CHUNK 65536

// What a client asks of the server, before all else.
struct order {
    enum { ECHO, SOURCE, SINK, RESET, LATE, CAT, FLOOD, DRAIN } what;
    int pause_ms;
    long len;
};

static struct sockaddr_in server;
static char pattern[PERIOD + CHUNK];
static long count = 1000;

static const char *error_name(long result) { return result < 0 ? strerrorname_np(errno) : "none"; }

static long least(long a, long b) { return a < b ? a : b; }

static int connect_to(int fd, struct sockaddr_in to) { return connect(fd, (struct sockaddr *)&to, sizeof to); }

// Both return how far the stream has come.
static long put_some(int fd, long at, long end)
{
    long len = write(fd, pattern + at % PERIOD, least(end - at, CHUNK));
    return len > 0 ? at + len : at;
}

static long check(const char *bytes, long at, long len)
{
    if (len > 0 && memcmp(bytes, pattern + at % PERIOD, len)) {
        printf("WRONG BYTES after %ld\n", at);
        exit(1);
    }
    return len > 0 ? at + len : at;
}

static long put(int fd, long at, long end)
{
    for (long before = -1; at < end && at != before;) before = at, at = put_some(fd, at, end);
    return at;
}

static long get(int fd, long at, long end)
{
    char bytes[CHUNK];
    for (long before = -1; at < end && at != before;) before = at, at = check(bytes, at, read(fd, bytes, least(end - at, CHUNK)));
    return at;
}

static void serve_one(int fd)
{
    static char bytes[CHUNK];
    struct order order;
    long len, total = 0;
    if (recv(fd, &order, sizeof order, MSG_WAITALL) != sizeof order) return;
    usleep(order.pause_ms * 1000);
    switch (order.what) {
    case ECHO:
        while ((len = read(fd, bytes, sizeof bytes)) > 0 && write(fd, bytes, len) == len) {}
        break;
    case SOURCE: put(fd, 0, order.len); break;
    case SINK: total = get(fd, 0, 1L << 60), send(fd, &total, sizeof total, 0); break;
    case RESET: setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)); break;
    case LATE: put(fd, 0, order.len), get(fd, 0, 1L << 60); break;
    case CAT: dup2(fd, 0), dup2(fd, 1), execlp("cat", "cat", NULL); break;
    case FLOOD:
        while (total < order.len && (len = write(fd, bytes, least(order.len - total, CHUNK))) > 0) total += len;
        break;
    case DRAIN:
        while (read(fd, bytes, sizeof bytes) > 0) {}
        break;
    }
}

static int serve(void)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0), udp = socket(AF_INET, SOCK_DGRAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    signal(SIGCHLD, SIG_IGN);
    if (bind(listener, (struct sockaddr *)&server, sizeof server) || bind(udp, (struct sockaddr *)&server, sizeof server) || listen(listener, 64)) return 1;
    for (struct pollfd both[] = {{listener, POLLIN, 0}, {udp, POLLIN, 0}}; poll(both, 2, 600000) > 0;) {
        static char datagram[CHUNK];
        struct sockaddr_in from;
        socklen_t from_len = sizeof from;
        if (both[1].revents) {
            long len = recvfrom(udp, datagram, sizeof datagram, 0, (struct sockaddr *)&from, &from_len);
            sendto(udp, datagram, len, 0, (struct sockaddr *)&from, from_len);
            continue;
        }
        int fd = accept(listener, NULL, NULL);
        if (!fork()) close(listener), close(udp), serve_one(fd), _exit(0);
        close(fd);
    }
    return 0;
}

static int ask_on(int fd, struct order order)
{
    if (write(fd, &order, sizeof order) != sizeof order) printf("cannot order: %s\n", error_name(-1));
    return fd;
}

static int ask(int what, int pause_ms, long len)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect_to(fd, server)) printf("cannot connect: %s\n", error_name(-1)), exit(1);
    return ask_on(fd, (struct order){what, pause_ms, len});
}

static long sunk(int fd)
{
    long total = -1;
    shutdown(fd, SHUT_WR);
    fcntl(fd, F_SETFL, 0);
    recv(fd, &total, sizeof total, MSG_WAITALL);
    return total;
}

// After a few of these, a lane's ring has taken over.
static int warm_echo(void)
{
    int fd = ask(ECHO, 0, 0);
    for (int round = 0; round < 3; round++) put(fd, 0, 10), get(fd, 0, 10);
    return fd;
}

static void download(void)
{
    int fd = ask(SOURCE, 0, LONG_STREAM);
    char byte;
    long got = get(fd, 0, LONG_STREAM);
    printf("%ld, then %zd", got, read(fd, &byte, 1));
}

static void slow_download(void)
{
    int fd = ask(SOURCE, 0, 700000);
    long got = get(fd, 0, 1000);
    for (int step = 0; step < 4; step++) usleep(100000), got = get(fd, got, got + 170000);
    printf("%ld", get(fd, got, LONG_STREAM));
}

static void half_close(void)
{
    int fd = ask(SINK, 200, 0);
    put(fd, 0, LONG_STREAM);
    printf("%ld, ", sunk(fd));
    printf("%s", error_name(send(fd, "x", 1, MSG_NOSIGNAL)));
}

static void poll_upload(void)
{
    struct pollfd entry = {ask(SINK, 500, 0), POLLOUT, 0};
    long at = 0, in_vain = 0;
    fcntl(entry.fd, F_SETFL, O_NONBLOCK);
    for (long before; at < 4 * LONG_STREAM && poll(&entry, 1, -1) == 1; in_vain += at == before) before = at, at = put_some(entry.fd, at, 4 * LONG_STREAM);
    printf("%ld, %ld wakes in vain", sunk(entry.fd), in_vain);
}

static void duplex(unsigned flags)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), epoll = epoll_create1(0), error = -1;
    struct epoll_event event = {EPOLLIN | EPOLLOUT | flags, {.u64 = 77}};
    long sent = 0, got = 0;
    epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
    int started = connect_to(fd, server);
    printf("%s, ", error_name(started));
    epoll_wait(epoll, &event, 1, -1);
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    printf("event %d, error %d, ", (int)event.data.u64, error);
    ask_on(fd, (struct order){ECHO, 100, 0});
    do {
        char bytes[CHUNK];
        sent = put(fd, sent, LONG_STREAM);
        // As nginx does, it takes a short read for the end.
        for (long len = CHUNK; len == CHUNK;) len = read(fd, bytes, CHUNK), got = check(bytes, got, len);
        if (sent == LONG_STREAM && !flags) epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &(struct epoll_event){EPOLLIN, {.u64 = 77}});
    } while (got < LONG_STREAM && epoll_wait(epoll, &event, 1, -1) == 1);
    printf("%ld", got);
}

static void level_epoll(void) { duplex(0); }

static void edge_epoll(void) { duplex(EPOLLET); }

static void no_false_readiness(void)
{
    int fd = warm_echo(), wrong = 0;
    for (int round = 0; round < 200; round++) {
        fd_set readers;
        FD_ZERO(&readers);
        FD_SET(fd, &readers);
        put(fd, 0, 1);
        if (round % 2) wrong += select(fd + 1, &readers, NULL, NULL, NULL) != 1 || !FD_ISSET(fd, &readers);
        get(fd, 0, 1);
        wrong += ppoll(&(struct pollfd){fd, POLLIN, 0}, 1, &(struct timespec){0, round % 20 ? 0 : 5000000}, NULL);
    }
    printf("%d wrong", wrong);
}

static void refused(void)
{
    struct sockaddr_in closed = server;
    int fd = socket(AF_INET, SOCK_STREAM, 0), error = 0;
    closed.sin_port = htons(ntohs(server.sin_port) + 1);
    printf("%s, ", error_name(connect_to(fd, closed)));
    printf("then %s, ", error_name(connect_to(fd, server)));
    fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    connect_to(fd, closed);
    poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1);
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    printf("%s", strerrorname_np(error));
}

static void ignore(int signal) { (void)signal; }

static void timeouts_and_signals(void)
{
    int fd = warm_echo();
    char byte;
    printf("%s, ", error_name(recv(fd, &byte, 1, MSG_DONTWAIT)));
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 50000}, sizeof(struct timeval));
    printf("%s", error_name(read(fd, &byte, 1)));
    for (int flags = 0; flags <= SA_RESTART; flags += SA_RESTART) {
        fd = ask(LATE, 1000, 1);
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = flags}, NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 100000}, {0, 100000}}, NULL);
        long result = read(fd, &byte, 1);
        printf(", %s", error_name(result));
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
    }
}

static void *put_long(void *fd)
{
    put(*(int *)fd, 0, LONG_STREAM);
    return NULL;
}

static void threads(void)
{
    int fd = ask(ECHO, 0, 0);
    pthread_t writer;
    pthread_create(&writer, NULL, put_long, &fd);
    printf("%ld", get(fd, 0, LONG_STREAM));
    pthread_join(writer, NULL);
}

static void forked(void)
{
    int fd = warm_echo();
    if (!fork()) put(fd, 0, LONG_STREAM), _exit(0);
    printf("%ld", get(fd, 0, LONG_STREAM));
    wait(NULL);
}

static void killed_sharer(void)
{
    int fd = ask(SINK, 0, 0);
    if (!fork()) put(fd, 0, 500000), raise(SIGKILL);
    wait(NULL);
    put(fd, 500000, 600000);
    printf("%ld", sunk(fd));
}

// It goes on in `after_exec`, with bytes on their way in both directions.
static void exec_midway(void)
{
    char number[16];
    int fd = warm_echo();
    put(fd, 0, 150000);
    get(fd, 0, 1000);
    usleep(100000);
    put(fd, 150000, 160000);
    snprintf(number, sizeof number, "%d", fd);
    fflush(stdout);
    if (!fork()) execle("/proc/self/exe", "socket-cases", "after-exec", number, NULL, (char *[]){NULL}), _exit(1);
    wait(NULL);
    put(fd, 0, 5000);
    printf(", %ld", get(fd, 0, 5000));
}

static int after_exec(int fd)
{
    put(fd, 160000, 170000);
    printf("%ld", get(fd, 1000, 170000));
    return 0;
}

static void inetd(void)
{
    int fd = ask(CAT, 100, 0);
    put(fd, 0, 100000);
    shutdown(fd, SHUT_WR);
    printf("%ld", get(fd, 0, LONG_STREAM));
}

static void copies(void)
{
    int fd = warm_echo(), second = dup(fd), third = fcntl(fd, F_DUPFD_CLOEXEC, 100);
    put(fd, 0, 100), put(second, 100, 200);
    close(fd);
    put(third, 200, 300);
    syscall(SYS_close, second);
    // The number is free again, and must not lead to the connection.
    dup2(open("/dev/null", O_WRONLY), second), put(second, 0, 7), put(fd, 0, 7);
    shutdown(third, SHUT_WR);
    printf("%ld", get(third, 0, LONG_STREAM));
}

static void stdio_and_sendfile(void)
{
    char line[32] = "";
    int fd = warm_echo(), file = memfd_create("file", 0);
    send(fd, "one ", 4, 0);
    dprintf(fd, "%d %.1f ", 2, 3.5);
    FILE *stream = fdopen(fd, "r+");
    fputs("four\n", stream), fflush(stream);
    printf("%.14s, ", fgets(line, sizeof line, stream));
    fd = ask(SINK, 0, 0);
    put(file, 0, 900000), put(fd, 0, 300000);
    for (off_t at = 300000; at < 900000 && sendfile(fd, file, &at, 900000 - at) > 0;) {}
    printf("%ld", sunk(fd));
}

static void passed(void)
{
    int fd = warm_echo(), pair[2];
    union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof fd)]; } control = {{.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    struct sockaddr_in peer;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    put(fd, 0, 5000);
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    sendmsg(pair[0], &message, 0), close(fd), recvmsg(pair[1], &message, 0);
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    printf("%ld, peer %d", get(fd, 0, 5000), peer.sin_addr.s_addr == server.sin_addr.s_addr);
}

// As a program does that has its own system calls, or io_uring.
static long bare(long number, long fd, void *bytes, long len)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(fd), "S"(bytes), "d"(len) : "rcx", "r11", "memory");
    return number;
}

static void past_the_library(void)
{
    char bytes[CHUNK];
    int fd = ask(ECHO, 0, 0);
    long got = 0;
    bare(SYS_write, fd, pattern, 50000);
    for (long before = -1; got < 50000 && got != before;) before = got, got = check(bytes, got, bare(SYS_read, fd, bytes, CHUNK));
    printf("%ld", got);
}

static void peeks_and_vectors(void)
{
    char bytes[30];
    int fd = warm_echo(), waiting = 0;
    writev(fd, (struct iovec[]){{pattern, 5}, {NULL, 0}, {pattern + 5, 25}}, 3);
    while (!ioctl(fd, FIONREAD, &waiting) && waiting < 30) usleep(1000);
    printf("%d, %ld, ", waiting, check(bytes, 0, recv(fd, bytes, 8, MSG_PEEK)));
    printf("%ld, ", check(bytes, 0, readv(fd, (struct iovec[]){{bytes, 3}, {bytes + 3, 7}}, 2)));
    printf("%ld", check(bytes, 10, recv(fd, bytes, 20, MSG_WAITALL)));
}

static int option(int fd, int level, int name)
{
    int value = -1;
    getsockopt(fd, level, name, &value, &(socklen_t){sizeof value});
    return value;
}

static void names_and_options(void)
{
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in6 to = {.sin6_family = AF_INET6, .sin6_port = server.sin_port, .sin6_addr.s6_addr = {[10] = 255, 255}}, found;
    char text[64];
    memcpy(&to.sin6_addr.s6_addr[12], &server.sin_addr, 4);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    printf("%s, ", error_name(connect(fd, (struct sockaddr *)&to, sizeof to)));
    printf("%s, ", error_name(connect(fd, (struct sockaddr *)&to, sizeof to)));
    getpeername(fd, (struct sockaddr *)&found, &(socklen_t){sizeof found});
    printf("peer %d, ", !memcmp(&found, &to, sizeof to));
    getsockname(fd, (struct sockaddr *)&found, &(socklen_t){sizeof found});
    printf("%s, ", inet_ntop(AF_INET6, &found.sin6_addr, text, sizeof text));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){77}, sizeof(int));
    printf("%s, ", error_name(setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){-1}, sizeof(int))));
    printf("%d %d %d %d", option(fd, IPPROTO_TCP, TCP_NODELAY), option(fd, IPPROTO_TCP, TCP_KEEPIDLE), option(fd, SOL_SOCKET, SO_DOMAIN), fcntl(fd, F_GETFD));
}

static void ends(void)
{
    char byte;
    long result = 0;
    printf("%s, ", error_name(read(ask(RESET, 100, 0), &byte, 1)));
    int fd = ask(SOURCE, 0, 5);
    printf("%ld, ", get(fd, 0, 10));
    usleep(200000);
    printf("%s, ", error_name(send(fd, "x", 1, MSG_NOSIGNAL)));
    while (result >= 0) result = send(fd, pattern, 100, MSG_NOSIGNAL), usleep(10000);
    printf("%d", errno == EPIPE || errno == ECONNRESET);
}

static void datagrams(void)
{
    char bytes[CHUNK];
    struct sockaddr_in closed = server, from;
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    connect_to(fd, server);
    for (long len = 1; len < 30000; len *= 13) send(fd, pattern, len, 0), printf("%ld ", check(bytes, 0, read(fd, bytes, sizeof bytes)));
    send(fd, pattern, 100, 0), send(fd, pattern, 200, 0);
    printf("%zd ", recvfrom(fd, bytes, 10, MSG_TRUNC, (struct sockaddr *)&from, &(socklen_t){sizeof from}));
    printf("%zd, peer %d, ", recv(fd, bytes, 10, 0), from.sin_addr.s_addr == server.sin_addr.s_addr);
    closed.sin_port = htons(ntohs(server.sin_port) + 1);
    fd = socket(AF_INET, SOCK_DGRAM, 0);
    connect_to(fd, closed), send(fd, pattern, 1, 0);
    printf("%s, ", error_name(recv(fd, bytes, 1, 0)));
    connect_to(fd, server), send(fd, pattern, 3, 0);
    printf("%zd", recv(fd, bytes, 10, 0));
}

static void many_datagrams(void)
{
    char bytes[2][100];
    struct iovec pieces[] = {{bytes[0], 100}, {bytes[1], 50}};
    struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = pieces, .msg_iovlen = 1}}, {.msg_hdr = {.msg_iov = pieces + 1, .msg_iovlen = 1}}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    connect_to(fd, server), send(fd, pattern, 7, 0), usleep(200000);
    printf("%d ", recvmmsg(fd, messages, 2, MSG_WAITFORONE, NULL));
    printf("%u ", messages[0].msg_len);
    printf("%d ", sendmmsg(fd, messages, 2, 0));
    printf("%d ", recvmmsg(fd, messages, 2, 0, NULL));
    printf("%u", messages[1].msg_len);
}

static void edge_after_partial_read(void)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int fd = warm_echo(), epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
    for (long at = 0; at < 3; at++) {
        put(fd, 2 * at, 2 * at + 2);
        printf("%d ", epoll_wait(epoll, &event, 1, 20000));
        printf("%ld ", get(fd, at, at + 1));
    }
}

static void error_of_a_reset(void)
{
    int fd = ask(RESET, 0, 0), error = 0;
    poll(&(struct pollfd){fd, POLLIN, 0}, 1, 20000);
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    printf("%s", strerrorname_np(error));
}

// The cases from here on are run only by name.
static void endless_echo(void)
{
    int fd = warm_echo();
    long at = 0;
    for (long got = 0; got == at && access("/tmp/enough", F_OK); got = get(fd, got, at)) {
        errno = 0;
        if (put(fd, at, at + CHUNK) != at + CHUNK) break;
        at += CHUNK;
    }
    printf("%s", access("/tmp/enough", F_OK) ? errno ? "an error" : "a clean end" : at ? "intact" : "nothing");
}

static void round_trips(void)
{
    int fd = warm_echo();
    long done = 0;
    while (done < count && put(fd, 0, 64) == 64 && get(fd, 0, 64) == 64) done++;
    printf("%ld", done);
}

static void bulk(int what)
{
    static char bytes[CHUNK];
    int fd = ask(what, 0, count << 10);
    long total = 0, len = 1;
    while (len > 0 && total < count << 10) total += len = what == FLOOD ? read(fd, bytes, CHUNK) : write(fd, bytes, CHUNK);
    printf("%ld", total >> 10);
}

static void bulk_down(void) { bulk(FLOOD); }

static void bulk_up(void) { bulk(DRAIN); }

#define CASE(name) {#name, name}
static const struct { const char *name; void (*run)(void); } cases[] = {
    CASE(download), CASE(slow_download), CASE(half_close), CASE(poll_upload), CASE(level_epoll), CASE(edge_epoll),
    CASE(no_false_readiness), CASE(refused), CASE(timeouts_and_signals), CASE(threads), CASE(forked), CASE(killed_sharer),
    CASE(exec_midway), CASE(inetd), CASE(copies), CASE(stdio_and_sendfile), CASE(passed), CASE(past_the_library),
    CASE(peeks_and_vectors), CASE(names_and_options), CASE(ends), CASE(datagrams), CASE(many_datagrams),
    CASE(edge_after_partial_read), CASE(error_of_a_reset),
    CASE(endless_echo), CASE(round_trips), CASE(bulk_down), CASE(bulk_up),
};

int main(int argc, char **argv)
{
    if (argc < 3) return 2;
    for (unsigned at = 0; at < sizeof pattern; at++) pattern[at] = (char)(at % PERIOD * (at % PERIOD) >> 7);
    if (!strcmp(argv[1], "after-exec")) return after_exec(atoi(argv[2]));
    server = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    signal(SIGPIPE, SIG_IGN);
    if (!inet_aton(argv[1], &server.sin_addr)) return serve();
    if (argc > 4) count = atol(argv[4]);
    for (unsigned index = 0; index < sizeof cases / sizeof *cases; index++) {
        int status;
        if (argc == 3 && cases[index].run == endless_echo) break;
        if (argc > 3 && strcmp(argv[3], cases[index].name)) continue;
        printf("%s: ", cases[index].name), fflush(stdout);
        if (!fork()) alarm(argc == 3 ? 60 : 0), cases[index].run(), exit(0);
        wait(&status);
        printf(status ? " FAILED with status %d\n" : "\n", status);
    }
    return 0;
}
