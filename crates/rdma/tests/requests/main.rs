//! Seeded property tests of the engine, against a model of what each request may do.

mod scenario;

#[test]
fn requests_move_what_the_model_says_and_a_hostile_guest_reaches_only_what_is_granted() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut outcomes = [0; 2];
    for _ in 0..300 {
        let choices: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(1000).collect();
        scenario::run(&choices).into_iter().for_each(|has_succeeded| outcomes[usize::from(has_succeeded)] += 1);
    }
    assert!(outcomes.iter().all(|&count| count > 500), "{outcomes:?}");
}
