//! JavaScript cuts strings between the halves of an emoji, and JSON can spell such a half. Rust's strings cannot hold
//! one.

/// The UTF-16 unit of a `\uXXXX` at the start.
fn unit(json: &[u8]) -> Option<u16> {
    let digits = json.strip_prefix(b"\\u")?.get(..4).filter(|digits| digits.iter().all(u8::is_ascii_hexdigit))?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Turns each escape of a lone surrogate into that of U+FFFD, which is as long.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        at += match (unit(&json[at..]), json.get(at + 6..).and_then(unit)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => 12,
            (Some(0xD800..=0xDFFF), _) => {
                json[at + 2..at + 6].copy_from_slice(b"fffd");
                6
            }
            _ => 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_utf_16_reads_as_it_does_in_the_standard_library() {
        let mut rng = fastrand::Rng::with_seed(1);
        let units = [0xD83D, 0xDE00, 0xDBFF, 0xDC00, 0xE9, 0x5C, 0x75, 0x64, 0x38, 0x33];
        for _ in 0..2000 {
            let text: Vec<u16> = (0..rng.usize(..9)).map(|_| units[rng.usize(..units.len())]).collect();
            let spell = |&unit: &u16| match unit {
                0x5C => r"\\".into(),
                ..0x80 => char::from(unit as u8).to_string(),
                _ => format!("\\u{unit:04X}"),
            };
            let mut json = format!("\"{}\"", String::from_iter(text.iter().map(spell))).into_bytes();
            replace_lone_surrogates(&mut json);
            assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), String::from_utf16_lossy(&text));
        }
    }
}
