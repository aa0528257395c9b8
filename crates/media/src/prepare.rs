//! From pixels of any size to the image that a model takes, as its image processor would make it.

use dewar_program::{Image, ImageConfig, Sizing};

use crate::resize::resize;

/// `size` is the height and the width.
pub fn prepare(rgb: Vec<u8>, size: [usize; 2], image_config: ImageConfig) -> Image {
    let (grid, filter) = (image_config.grid(size), image_config.filter);
    let whole = grid.map(|tokens| tokens * image_config.side);
    let Sizing::Tiles { is_cut, .. } = image_config.sizing else {
        return Image::new(grid, resize(rgb, size, whole, filter));
    };
    let (tile, scaled) = (whole[0], with_longest_side(size, image_config.most_pixels.isqrt()));
    let stretched = if is_cut { in_whole_tiles(scaled, tile) } else { whole };
    let rgb = resize(resize(rgb, size, scaled, filter), scaled, stretched, filter);
    let cut = |band: &[u8], column: usize| {
        let lines = band.chunks(3 * stretched[1]).map(|line| &line[3 * column * tile..][..3 * tile]);
        Image::new(grid, Vec::from_iter(lines).concat())
    };
    let bands = rgb.chunks(3 * stretched[1] * tile).filter(|_| stretched != whole);
    let tiles = bands.map(|band| (0..stretched[1] / tile).map(|column| cut(band, column)).collect()).collect();
    Image::new(grid, resize(rgb, stretched, whole, filter)).with_tiles(tiles)
}

/// The shorter side for a new longer one, with the roundings of Idefics 3's processor.
fn in_proportion([height, width]: [usize; 2], longer: usize, round: impl Fn(usize) -> usize) -> [usize; 2] {
    let aspect = width as f64 / height as f64;
    match width >= height {
        true => [round((longer as f64 / aspect) as usize), longer],
        false => [longer, round((longer as f64 * aspect) as usize)],
    }
}

fn with_longest_side(size: [usize; 2], longest: usize) -> [usize; 2] {
    in_proportion(size, longest, |shorter| shorter.next_multiple_of(2).max(1))
}

fn in_whole_tiles(size: [usize; 2], tile: usize) -> [usize; 2] {
    in_proportion(size, size[0].max(size[1]).next_multiple_of(tile), |shorter| shorter.max(1).next_multiple_of(tile))
}
