//! Any stream from Splash's engine is read to its end or refused.
#![no_main]

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let mut rest = stream;
    while let Ok(Some(_)) = dewar_splash::wire::read_event(&mut rest) {}
});
