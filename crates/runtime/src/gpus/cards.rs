//! The graphics cards that Linux knows of, whether or not they have a driver.

use std::fs;
use std::path::Path;

use crate::error::CardKind;

pub const NVIDIA: u32 = 0x10DE;
pub const AMD: u32 = 0x1002;
/// AMD's built-in GPUs seldom have this much memory set aside.
const LEAST_AMD_CARD: u64 = 4 << 30;

pub struct Card {
    pub name: String,
    pub kind: CardKind,
    pub vendor: u32,
}

/// `root` is the root of the file system. Other systems have no such files, and so no cards.
pub fn cards(root: &Path) -> Vec<Card> {
    let devices = root.join("sys/bus/pci/devices").read_dir().into_iter().flatten().flatten();
    let mut cards: Vec<_> = devices.filter_map(|device| card(&device.path())).collect();
    if root.join("usr/lib/wsl/lib/libcuda.so.1").exists() {
        cards.push(Card { name: "NVIDIA's card".into(), kind: CardKind::Wsl, vendor: NVIDIA });
    }
    cards.sort_by(|a, b| a.name.cmp(&b.name));
    cards
}

fn card(device: &Path) -> Option<Card> {
    const DISPLAY_CLASS: u32 = 3;
    let read = |name: &str| fs::read_to_string(device.join(name)).ok();
    let hex = |name: &str| u32::from_str_radix(read(name)?.trim().strip_prefix("0x")?, 16).ok();
    let vendor = hex("vendor").filter(|_| hex("class").is_some_and(|class| class >> 16 == DISPLAY_CLASS))?;
    let (maker, kind) = match vendor {
        NVIDIA => ("NVIDIA", CardKind::Nvidia),
        AMD if read("mem_info_vram_total")?.trim().parse::<u64>().ok()? >= LEAST_AMD_CARD => ("AMD", CardKind::Amd),
        _ => return None,
    };
    Some(Card { name: format!("{maker}'s card at {}", device.file_name()?.display()), kind, vendor })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_graphics_cards_are_listed() {
        let root = tempfile::tempdir().unwrap();
        assert!(cards(root.path()).is_empty());
        for (address, class, vendor, memory) in [
            ("0000:01:00.0", "0x030200", "0x10de", 0),
            ("0000:01:00.1", "0x040300", "0x10de", 0),
            ("0000:02:00.0", "0x030000", "0x1002", 16_u64 << 30),
            ("0000:03:00.0", "0x030000", "0x1002", 512 << 20),
            ("0000:04:00.0", "0x030000", "0x8086", 0),
        ] {
            let device = root.path().join("sys/bus/pci/devices").join(address);
            fs::create_dir_all(&device).unwrap();
            for (name, text) in [("class", class), ("vendor", vendor), ("mem_info_vram_total", &memory.to_string())] {
                fs::write(device.join(name), format!("{text}\n")).unwrap();
            }
        }
        let names: Vec<_> = cards(root.path()).into_iter().map(|card| card.name).collect();
        assert_eq!(names, ["AMD's card at 0000:02:00.0", "NVIDIA's card at 0000:01:00.0"]);
    }
}
