//! The MAC-learning core and batched poll loop of vuswitch.
