//! Ports of different strategies on one switch.

use vuswitch_suite::{Rig, STRATEGIES, TestCase, tests};

use crate::support::{converse, exchange, join, split};

pub fn tests() -> Vec<TestCase> {
    tests![a_port_exchanges_frames_with_one_of_every_strategy]
}

fn a_port_exchanges_frames_with_one_of_every_strategy(rig: &Rig) {
    for strategy in STRATEGIES {
        let switch = rig.switch(&["a", &format!("b,strategy={strategy}")]);
        let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split().paged(9014)));
        assert_eq!(switch.port("b").strategy, *strategy);
        converse(&mut a, &mut b);
        [64, 1514, 9014].into_iter().for_each(|len| exchange(&mut a, &mut b, len, 1000));
    }
}
