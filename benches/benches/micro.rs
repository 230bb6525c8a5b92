//! Criterion benchmarks of the switch's parts, and of a delivery under each strategy.
//!
//! For the parts, guest and switch share a core, and only the switch is timed.

use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use vuswitch_benches::Xorshift;
use vuswitch_benches::in_process::{InProcessNetwork, address, nic};
use vuswitch_benches::load::{ethernet, submit};
use vuswitch_benches::offloads::{FRAME_LEN, LargeFrames, PlainCopy};
use vuswitch_benches::strategies::{DeliveryBench, LONGEST_FRAME, MeasuredPath};
use vuswitch_core::bridge::Bridge;
use vuswitch_core::{BATCH, BatchStore, Budget, Forwarder, PortId, Routes, SharedBytes, Tick};
use vuswitch_guest_driver::{GuestConfig, feature};

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Source and destination of a batch of frames, each to a random one of the learned addresses.
fn lookup(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lookup");
    group.throughput(Throughput::Elements(BATCH as u64));
    for addresses in [1, 10, 100, 1_000, 10_000, 100_000] {
        let mut bridge = Bridge::new(1 << 20);
        let mut store = BatchStore::default();
        let mut routes = Routes::default();
        for port in [0, 1] {
            bridge.add_port(PortId(port), &vuswitch_core::PortLog::default());
        }
        let mut route = |from: u16, heads: &[[u8; 14]]| {
            let batch = store.open(Budget::FULL);
            for head in heads.iter() {
                batch.push(SharedBytes::EMPTY, head[..].into());
            }
            let frames = batch.snapshot();
            routes.clear();
            let time = timed(|| bridge.route(PortId(from), frames, Tick(0), &mut routes));
            (time, routes.iter().eq([(PortId(1), frames.set())]))
        };
        for number in 0..addresses {
            route(1, &[ethernet(address(1, 0), address(1, number))]);
        }
        let mut random = Xorshift(1);
        group.bench_function(BenchmarkId::from_parameter(addresses), |bencher| {
            bencher.iter_custom(|batches| {
                let one = |_| {
                    let heads = [(); BATCH].map(|()| ethernet(address(1, random.below(addresses)), address(0, 0)));
                    let (time, all_found) = route(0, &heads);
                    assert!(all_found);
                    time
                };
                (0..batches).map(one).sum()
            });
        });
    }
}

/// Taking a batch from a transmit ring and giving it back.
fn ring_walk(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring_walk");
    group.throughput(Throughput::Elements(BATCH as u64));
    for (layout, features) in [("split", 0), ("packed", feature::RING_PACKED)] {
        for (shape, cuts, indirect_from) in [("plain", 0, None), ("chained", 1, None), ("indirect", 1, Some(0))] {
            let mut config = GuestConfig::default().with(features | feature::INDIRECT_DESC);
            config.tx.cuts = vec![12; cuts];
            config.tx.indirect_from = indirect_from;
            let (mut guest, mut source, _) = nic(&config, address(0, 0));
            let mut store = BatchStore::default();
            source.disarm();
            group.bench_function(BenchmarkId::new(layout, shape), |bencher| {
                bencher.iter_custom(|batches| {
                    let one = |_| {
                        for _ in 0..BATCH {
                            submit(&mut guest.tx, &[], 64);
                        }
                        guest.tx.ring.publish();
                        timed(|| {
                            let batch = store.open(Budget::FULL);
                            source.take(batch).expect("the ring is sound");
                            assert_eq!(batch.bytes(), BATCH * 64);
                            source.give_back();
                        })
                    };
                    (0..batches).map(one).sum()
                });
            });
        }
    }
}

/// From one guest's ring through the bridge into another's.
fn delivery(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("delivery");
    for len in [64, 512, 1514, 9014] {
        let mut config = GuestConfig::default().sending(len);
        config.rx.buffer_len = config.tx.buffer_len;
        let mut network = InProcessNetwork::new(1);
        let [mut from, mut to] = network.pair([&config; 2], 0);
        let head = ethernet(to.mac, from.mac);
        for frames in [1, 8, 32, 64] {
            group.throughput(Throughput::Elements(frames as u64));
            group.bench_function(BenchmarkId::new(format!("{len}_bytes"), frames), |bencher| {
                bencher.iter_custom(|batches| {
                    let one = |_| {
                        for _ in 0..frames {
                            submit(&mut from.tx, &head, len);
                        }
                        let time = network.run_until_sent(&mut from.tx);
                        assert_eq!(to.empty(), frames);
                        time
                    };
                    (0..batches).map(one).sum()
                });
            });
        }
    }
}

fn large_frames(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("large_frames");
    group.throughput(Throughput::Bytes(FRAME_LEN as u64));
    let mut plain = PlainCopy::default();
    group.bench_function("memcpy", |bencher| bencher.iter_custom(|frames| plain.time(frames)));
    for (name, receiver_takes_them) in [("whole", true), ("segmented", false)] {
        let mut large = LargeFrames::new(receiver_takes_them);
        group.bench_function(name, |bencher| bencher.iter_custom(|frames| large.time(frames)));
    }
}

/// From one guest to another through the daemon, which has its own core, and through any setters, which share that.
fn strategies(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("strategies");
    // Each sample asks the daemon for its counters.
    group.sample_size(20);
    for path in MeasuredPath::available() {
        // Started only if it is measured.
        let mut bench = None;
        // Both lengths are enough for remap to swap.
        for (len, frames) in [(1514, 1), (1514, 32), (LONGEST_FRAME, 32)] {
            group.throughput(Throughput::Elements(frames as u64));
            group.bench_function(BenchmarkId::new(path.name(), format!("{frames}_of_{len}_bytes")), |bencher| {
                let bench = bench.get_or_insert_with(|| DeliveryBench::start(path));
                bencher.iter_custom(|batches| bench.time(batches, frames, len));
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_millis(600));
    targets = lookup, ring_walk, delivery, large_frames, strategies
}
criterion_main!(benches);
