//! The engine's state machine at work, while the input decides what its broker does and lies.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    simulation::withstand(script);
});
