//! Resizing with Pillow's roundings: one axis, to bytes, and then the other.

use std::f64::consts::PI;

use dewar_program::Filter;

/// Weights are fixed-point numbers.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// The distance from which a filter's weight is zero.
fn support(filter: Filter) -> f64 {
    match filter {
        Filter::Bilinear => 1.0,
        Filter::Bicubic => 2.0,
        Filter::Lanczos => 3.0,
    }
}

fn weight(filter: Filter, distance: f64) -> f64 {
    let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(x * PI) / (x * PI) };
    match (filter, distance.abs()) {
        (_, x) if x >= support(filter) => 0.0,
        (Filter::Bilinear, x) => 1.0 - x,
        // Catmull and Rom's.
        (Filter::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        (Filter::Bicubic, x) => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
        (Filter::Lanczos, x) => sinc(x) * sinc(x / 3.0),
    }
}

/// For each output, its first input and the weights from there on. Shrinking widens the filter.
fn taps(from: usize, to: usize, filter: Filter) -> Vec<(usize, Vec<i32>)> {
    let scale = from as f64 / to as f64;
    let one = |output: usize| {
        let (centre, spread) = ((output as f64 + 0.5) * scale, scale.max(1.0));
        let inputs = (centre - support(filter) * spread + 0.5) as usize
            ..((centre + support(filter) * spread + 0.5) as usize).min(from);
        let weights = inputs.clone().map(|input| weight(filter, (input as f64 + 0.5 - centre) / spread));
        let total: f64 = weights.clone().sum();
        (inputs.start, weights.map(|weight| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32).collect())
    };
    (0..to).map(one).collect()
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

/// Sizes are heights and widths.
pub fn resize(rgb: Vec<u8>, from: [usize; 2], to: [usize; 2], filter: Filter) -> Vec<u8> {
    let [lost_rows, lost_columns] = [0, 1].map(|axis| from[axis] as isize - to[axis] as isize);
    // Pillow's order. It shows where a sharp edge overshoots.
    match lost_rows > 2 * lost_columns.max(0) {
        true => across(down(rgb, from[0], to[0], filter), from[1], to[1], filter),
        false => down(across(rgb, from[1], to[1], filter), from[0], to[0], filter),
    }
}

fn across(rgb: Vec<u8>, from: usize, to: usize, filter: Filter) -> Vec<u8> {
    if from == to {
        return rgb;
    }
    let (taps, mut out) = (taps(from, to, filter), Vec::with_capacity(rgb.len() / from * to));
    for row in rgb.as_chunks::<3>().0.chunks(from) {
        for (first, weights) in &taps {
            let add = |sums: [i32; 3], (pixel, weight): (&[u8; 3], &i32)| {
                std::array::from_fn(|colour| sums[colour] + i32::from(pixel[colour]) * weight)
            };
            out.extend(row[*first..].iter().zip(weights).fold([HALF; 3], add).map(to_byte));
        }
    }
    out
}

fn down(rgb: Vec<u8>, from: usize, to: usize, filter: Filter) -> Vec<u8> {
    if from == to {
        return rgb;
    }
    let (line, mut out) = (rgb.len() / from, Vec::with_capacity(rgb.len() / from * to));
    for (first, weights) in taps(from, to, filter) {
        let mut sums = vec![HALF; line];
        for (row, weight) in rgb.chunks(line).skip(first).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        out.extend(sums.into_iter().map(to_byte));
    }
    out
}
