// One set of RDMA cases, to be run on soft RoCE and on the engine. Each side prints its completions and its memory.
//   verbs-cases serve PORT [CASE] | verbs-cases ADDRESS PORT [CASE]
// An immediate goes by the other name in its union, which sparse takes for a plain integer.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MEMORY (1 << 20)
// The region leaves this much at each end of the memory, and starts within a page.
#define MARGIN 4104
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)

enum twist {
    NONE, INLINE, GATHER, EVENTS, LATE_RECEIVE, UNSIGNALED, WRONG_GUESS,
    WRONG_LKEY, WRONG_RKEY, WRONG_DOMAIN, REGION_ACCESS, PAIR_ACCESS, PAST_END, BEFORE_START, DEREGISTERED,
    SHORT_RECEIVE, WRONG_RECEIVE_KEY, NO_RECEIVE, PEER_GONE, FLUSH, ENDLESS,
};

#define CASE(opcode, len, twist) {#opcode " " #len " " #twist, IBV_WR_##opcode, len, twist}
static const struct verbs_case { const char *name; enum ibv_wr_opcode opcode; unsigned len; enum twist twist; } cases[] = {
    CASE(SEND, 0, NONE), CASE(SEND, 300000, NONE), CASE(SEND, 60, INLINE), CASE(SEND, 9000, GATHER), CASE(SEND, 100, EVENTS),
    CASE(SEND, 100, LATE_RECEIVE), CASE(SEND_WITH_IMM, 5000, NONE), CASE(RDMA_WRITE, 300000, NONE), CASE(RDMA_WRITE, 60, INLINE),
    CASE(RDMA_WRITE, 9000, GATHER), CASE(RDMA_WRITE, 100, UNSIGNALED), CASE(RDMA_WRITE_WITH_IMM, 5000, EVENTS),
    CASE(RDMA_READ, 300000, NONE), CASE(RDMA_READ, 9000, GATHER), CASE(ATOMIC_FETCH_AND_ADD, 8, NONE),
    CASE(ATOMIC_CMP_AND_SWP, 8, NONE), CASE(ATOMIC_CMP_AND_SWP, 8, WRONG_GUESS),
    CASE(RDMA_WRITE, 100, WRONG_LKEY), CASE(RDMA_WRITE, 100, WRONG_RKEY), CASE(RDMA_WRITE, 100, WRONG_DOMAIN),
    CASE(RDMA_WRITE, 100, REGION_ACCESS), CASE(RDMA_READ, 100, REGION_ACCESS), CASE(ATOMIC_FETCH_AND_ADD, 8, REGION_ACCESS),
    CASE(RDMA_WRITE, 100, PAIR_ACCESS), CASE(RDMA_WRITE, 20000, PAST_END), CASE(RDMA_READ, 100, PAST_END),
    CASE(RDMA_WRITE, 100, BEFORE_START), CASE(RDMA_WRITE, 100, DEREGISTERED), CASE(SEND, 200, SHORT_RECEIVE),
    CASE(SEND, 100, WRONG_RECEIVE_KEY), CASE(SEND, 100, NO_RECEIVE), CASE(SEND, 100, PEER_GONE), CASE(SEND, 100, FLUSH),
    CASE(RDMA_WRITE, 500000, ENDLESS),
};

struct card { union ibv_gid gid; uint64_t address; uint32_t pair, key; };

static int peer, is_requester;
static unsigned char *memory;

static void *need(void *made, const char *what)
{
    if (!made) perror(what), exit(1);
    return made;
}

static void trade(void *ours, void *theirs, size_t len)
{
    if (write(peer, ours, len) != (ssize_t)len || recv(peer, theirs, len, MSG_WAITALL) != (ssize_t)len) puts("the peer has gone"), exit(1);
}

static void meet(void) { trade(&(char){0}, &(char){0}, 1); }

static uint32_t checksum(void)
{
    uint32_t sum = 0;
    for (unsigned at = 0; at < MEMORY / 4; at++) sum = sum * 31 + ((uint32_t *)memory)[at];
    return sum;
}

// Prints `wanted` completions. Only an error's number and status are defined.
static void complete(struct ibv_cq *cq, int wanted)
{
    struct ibv_wc wc;
    for (int tries = 0; wanted && tries < 20000; tries++) {
        if (ibv_poll_cq(cq, 1, &wc) < 1) {
            usleep(500);
            continue;
        }
        printf(" [%d %s", (int)wc.wr_id, ibv_wc_status_str(wc.status));
        if (!wc.status) printf(", opcode %d, immediate %x", wc.opcode, wc.opcode & IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM ? wc.invalidated_rkey : 0);
        if (!wc.status && wc.opcode & IBV_WC_RECV) printf(", %u bytes", wc.byte_len);
        printf("]");
        wanted--;
    }
}

static void await_event(struct ibv_comp_channel *channel, struct ibv_cq *expected)
{
    struct ibv_cq *cq;
    void *context;
    int is_there = poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 20000) == 1 && !ibv_get_cq_event(channel, &cq, &context);
    printf(" event %d", is_there && cq == expected && context == &peer);
    if (is_there) ibv_ack_cq_events(cq, 1);
}

static void connect_pair(struct ibv_qp *qp, struct card theirs, enum twist twist)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = theirs.pair, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
        .min_rnr_timer = 12, .timeout = twist == PEER_GONE ? 12 : 18, .retry_cnt = 3, .rnr_retry = twist == NO_RECEIVE ? 1 : 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = theirs.gid, .sgid_index = 1, .hop_limit = 1}},
    };
    int failed = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    attr.qp_state = IBV_QPS_RTS;
    failed |= ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
    need(failed ? NULL : qp, "connect");
}

static void request(const struct verbs_case *it, struct ibv_qp *qp, struct ibv_mr *mr, struct card theirs)
{
    uintptr_t start = (uintptr_t)mr->addr;
    uint32_t lkey = mr->lkey + (it->twist == WRONG_LKEY);
    struct ibv_sge whole = {start + 8, it->len, lkey}, parts[] = {{start + 50001, 1, lkey}, {start + 3, 4999, lkey}, {start + 70000, 4000, lkey}};
    struct ibv_send_wr *bad, wr = {
        .wr_id = 1, .sg_list = it->twist == GATHER ? parts : &whole, .num_sge = it->twist == GATHER ? 3 : it->len > 0, .opcode = it->opcode,
        .send_flags = (it->twist == UNSIGNALED ? 0 : IBV_SEND_SIGNALED) | (it->twist == INLINE ? IBV_SEND_INLINE : 0), .invalidate_rkey = 0xabcd,
    };
    uint64_t address = theirs.address + (it->twist == PAST_END ? MEMORY - 2 * MARGIN - it->len + 1 : it->twist == BEFORE_START ? -1UL : 16);
    uint32_t rkey = theirs.key + (it->twist == WRONG_RKEY);
    if (it->len == 8) {
        wr.wr.atomic.remote_addr = address, wr.wr.atomic.rkey = rkey, wr.wr.atomic.swap = 42;
        wr.wr.atomic.compare_add = 1000 + (it->twist == WRONG_GUESS);
    } else {
        wr.wr.rdma.remote_addr = address, wr.wr.rdma.rkey = rkey;
    }
    printf(" posted %d", ibv_post_send(qp, &wr, &bad));
    struct ibv_wc wc = {.status = IBV_WC_SUCCESS};
    while (it->twist == ENDLESS && !wc.status) {
        if (ibv_poll_cq(qp->send_cq, 1, &wc) == 1 && !wc.status) memory[MARGIN + 8]++, ibv_post_send(qp, &wr, &bad);
        else usleep(100);
    }
    if (it->twist == ENDLESS) puts(" until an error"), exit(0);
    wr.wr_id = 2, wr.send_flags = IBV_SEND_SIGNALED;
    if (it->twist == UNSIGNALED) ibv_post_send(qp, &wr, &bad);
}

static void receive(const struct verbs_case *it, struct ibv_qp *qp, struct ibv_mr *mr)
{
    uintptr_t start = (uintptr_t)mr->addr;
    uint32_t lkey = mr->lkey + (it->twist == WRONG_RECEIVE_KEY);
    struct ibv_sge parts[] = {{start + 900000, 77, lkey}, {start + 5, it->twist == SHORT_RECEIVE ? 23 : 400000, lkey}};
    struct ibv_recv_wr *bad, wr = {.wr_id = 7, .sg_list = parts, .num_sge = 2};
    need(ibv_post_recv(qp, &wr, &bad) ? NULL : qp, "post a receive");
}

static void run(struct ibv_context *context, const struct verbs_case *it)
{
    enum twist own = is_requester ? NONE : it->twist;
    int takes_receive = it->opcode >= IBV_WR_RDMA_WRITE_WITH_IMM && it->opcode <= IBV_WR_SEND_WITH_IMM && !is_requester;
    for (unsigned at = 0; at < MEMORY / 4; at++) ((uint32_t *)memory)[at] = at * (is_requester ? 2654435761u : 40503u);
    memcpy(memory + MARGIN + 16, &(uint64_t){1000}, 8);
    uint32_t before = checksum();
    struct ibv_pd *pd = need(ibv_alloc_pd(context), "domain"), *other = need(ibv_alloc_pd(context), "domain");
    int allowed = own != REGION_ACCESS ? ALL_ACCESS : IBV_ACCESS_LOCAL_WRITE | (it->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ);
    struct ibv_mr *mr = need(ibv_reg_mr(own == WRONG_DOMAIN ? other : pd, memory + MARGIN, MEMORY - 2 * MARGIN, allowed), "region");
    struct ibv_comp_channel *channel = need(ibv_create_comp_channel(context), "channel");
    struct ibv_cq *cq = need(ibv_create_cq(context, 16, &peer, channel, 0), "completion queue");
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {8, 8, 4, 4, 64}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = need(ibv_create_qp(pd, &init), "pair");
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = own == PAIR_ACCESS ? IBV_ACCESS_REMOTE_READ : ALL_ACCESS};
    ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (takes_receive && own != LATE_RECEIVE && own != NO_RECEIVE) receive(it, qp, mr);
    if (it->twist == EVENTS) ibv_req_notify_cq(cq, 0);
    struct card ours = {.address = (uintptr_t)mr->addr, .pair = qp->qp_num, .key = mr->rkey}, theirs;
    ibv_query_gid(context, 1, 1, &ours.gid);
    trade(&ours, &theirs, sizeof ours);
    connect_pair(qp, theirs, it->twist);
    meet();
    if (own == DEREGISTERED) ibv_dereg_mr(mr), mr = NULL;
    if (own == PEER_GONE) ibv_destroy_qp(qp), qp = NULL;
    if (own == FLUSH) attr.qp_state = IBV_QPS_ERR, ibv_modify_qp(qp, &attr, IBV_QP_STATE);
    meet();

    printf("%s:", it->name);
    if (is_requester && it->twist != FLUSH) request(it, qp, mr, theirs);
    if (own == LATE_RECEIVE) usleep(200000), receive(it, qp, mr);
    if (own == ENDLESS) {
        while (access("/tmp/enough", F_OK)) usleep(10000);
        ibv_dereg_mr(mr);
        before = checksum();
        usleep(300000);
        printf(" %s\n", before == checksum() ? "no byte after deregistering" : "WRITTEN AFTER DEREGISTERING"), exit(0);
    }
    if (it->twist == EVENTS) await_event(channel, cq);
    complete(cq, is_requester ? it->twist != FLUSH : takes_receive && own != NO_RECEIVE && own != PEER_GONE);
    meet();
    if (qp) ibv_query_qp(qp, &attr, IBV_QP_STATE, &init);
    printf(" state %d, memory ", qp ? (int)attr.qp_state : -1);
    printf(before == checksum() ? "as it was\n" : "%08x\n", checksum());
    if ((qp && ibv_destroy_qp(qp)) || ibv_destroy_cq(cq) || ibv_destroy_comp_channel(channel) || (mr && ibv_dereg_mr(mr)) || ibv_dealloc_pd(pd) || ibv_dealloc_pd(other)) puts("cannot clean up");
}

int main(int argc, char **argv)
{
    if (argc < 3) return 2;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    is_requester = inet_aton(argv[1], &address.sin_addr);
    peer = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(peer, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    for (int tries = 0; is_requester && connect(peer, (struct sockaddr *)&address, sizeof address) && tries < 600; tries++) usleep(100000);
    if (!is_requester && !bind(peer, (struct sockaddr *)&address, sizeof address) && !listen(peer, 1)) peer = accept(peer, NULL, NULL);
    struct ibv_device **devices = need(ibv_get_device_list(NULL), "devices");
    struct ibv_context *context = need(ibv_open_device(need(devices[0], "device")), "open");
    memory = need(valloc(MEMORY), "memory");
    setlinebuf(stdout);
    for (unsigned index = 0; index < sizeof cases / sizeof *cases; index++) {
        if (argc > 3 ? strstr(cases[index].name, argv[3]) != NULL : cases[index].twist != ENDLESS) run(context, &cases[index]);
    }
    return ibv_close_device(context);
}
