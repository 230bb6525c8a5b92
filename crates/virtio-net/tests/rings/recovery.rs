//! Where a packed ring stands, after a crash between any two of the device's stores.

use proptest::collection::vec;
use proptest::prelude::*;
use vuswitch_core::Budget;
use vuswitch_guest_driver::{DriverDescriptor, DriverRing, feature};
use vuswitch_virtio_net::QueuePosition;
use vuswitch_virtqueue::{RingBase, RingError};

use crate::for_all;
use crate::machine::{BUFFERS_AT, QueueFixture, layout_of};

const FEATURES: u64 = feature::VERSION_1 | feature::RING_PACKED;
const WRAP: u16 = 1 << 15;

fn recover(machine: &QueueFixture, ring: &DriverRing, stale: u16) -> Result<u16, RingError> {
    let position = QueuePosition::default();
    machine.setup(FEATURES, layout_of(ring), RingBase::Claimed(stale), false).into_source(&position)?;
    Ok(position.get())
}

#[test]
fn a_packed_ring_is_found_again_between_chains_and_never_guessed_within_one() {
    // Each round offers some chains, and then has one used.
    let rounds = vec((vec(prop_oneof![Just(1u16), 1..=8u16], 0..4), any::<u16>()), 1..30);
    for_all(200, (1..=8u16, rounds), |machine, (size, rounds)| {
        machine.reset();
        let mut ring = DriverRing::new(&mut machine.regions[0].span(), size, FEATURES);
        let setup = machine.setup(FEATURES, layout_of(&ring), RingBase::Claimed(WRAP), false);
        let mut source = setup.into_source(&QueuePosition::default()).unwrap();
        let position = |slots: u16| slots % size + if (slots / size).is_multiple_of(2) { WRAP } else { 0 };
        let table = ring.descriptor_area().clone();
        let mut passed = 0;
        for (chains, stale) in rounds {
            for len in chains.into_iter().map(|len| len.min(size)) {
                if len <= ring.free() {
                    ring.add(
                        &vec![DriverDescriptor { address: BUFFERS_AT, len: 60, flags: 0 }; len.into()],
                        len.into(),
                    );
                }
            }
            ring.publish();
            source.take(machine.store.open(Budget { frames: 1, ..Budget::FULL })).unwrap();
            let before = table.to_vec();
            source.give_back();
            let after = table.to_vec();
            let Some(len) = ring.pop().unwrap().map(|used| used.token as u16) else { continue };

            // The stores again, one at a time. A chain's first slot comes last, or the driver would reuse the rest.
            table.write(0, &before);
            assert_eq!(recover(machine, &ring, stale), Ok(position(passed)));
            for slot in passed + 1..passed + len {
                let at = usize::from(slot % size) * DriverDescriptor::SIZE;
                table.write(at, &after[at..][..DriverDescriptor::SIZE]);
                assert_eq!(recover(machine, &ring, stale), Err(RingError::UnknownPosition));
            }
            table.write(0, &after);
            passed += len;
            assert_eq!(recover(machine, &ring, stale), Ok(position(passed)));
        }
    });
}

#[test]
fn a_packed_ring_is_taken_over_from_a_back_end_that_marks_only_the_first_slot_of_a_chain() {
    for_all(200, (2..=8u16, vec(1..=8u16, 1..30)), |machine, (size, chains)| {
        machine.reset();
        let mut ring = DriverRing::new(&mut machine.regions[0].span(), size, FEATURES);
        let position = |slots: u16| slots % size + if (slots / size).is_multiple_of(2) { WRAP } else { 0 };
        let table = ring.descriptor_area().clone();
        let mut passed = 0;
        for len in chains.into_iter().map(|len| len.min(size)) {
            ring.add(&vec![DriverDescriptor { address: BUFFERS_AT, len: 60, flags: 0 }; len.into()], 0);
            ring.publish();
            let [first, last] =
                [passed, passed + len - 1].map(|slot| usize::from(slot % size) * DriverDescriptor::SIZE);
            let mut id = [0; 2];
            let flags = if position(passed) & WRAP != 0 { 0x8080u16 } else { 0 };
            table.read(last + 12, &mut id);
            table.write(first + 12, [id, flags.to_le_bytes()].as_flattened());
            assert!(ring.pop().unwrap().is_some());
            passed += len;
        }
        if position(passed) != WRAP {
            assert_eq!(recover(machine, &ring, position(passed)), Ok(position(passed)));
            // From now on the ring describes itself.
            assert_eq!(recover(machine, &ring, WRAP), Ok(position(passed)));
        }
    });
}
