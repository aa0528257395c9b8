//! The process that reads one PDF.

use std::io::{self, Read, Write};

use dewar_program::ImageConfig;
use hayro::hayro_interpret::{InterpreterCache, InterpreterSettings};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{DecryptionError, LoadPdfError, Pdf};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};

use super::*;

/// From standard input to standard output.
pub fn serve_reader() -> io::Result<()> {
    // These hold even if the server is gone. A core file would put the document on disk.
    #[cfg(unix)]
    for (resource, limit) in [
        (rlimit::Resource::CPU, WHOLE_TIME.as_secs() + 1),
        (rlimit::Resource::DATA, MEMORY_BYTES),
        (rlimit::Resource::CORE, 0),
    ] {
        let _ = resource.set(limit, limit);
    }
    let (mut input, mut out, mut bytes) = (io::stdin().lock(), io::stdout().lock(), Vec::new());
    let [side, least_pixels, most_pixels] = read_numbers(&mut input)?;
    let image_config = (side > 0).then_some(ImageConfig::nearest(side, least_pixels, most_pixels));
    input.read_to_end(&mut bytes)?;
    let mut send = |kind, [rows, columns]: [usize; 2], bytes: &[u8]| {
        write_numbers(&mut out, &[kind, rows, columns, bytes.len()])?;
        out.write_all(bytes).and_then(|()| out.flush())
    };
    let pdf = match open(bytes, image_config.is_some()) {
        Ok(pdf) => pdf,
        Err(problem) => return send(REFUSAL, [0; 2], problem.as_bytes()),
    };
    let (for_text, for_images) = (InterpreterCache::new(), RenderCache::new());
    for page in pdf.pages().iter() {
        let text = layout::text(glyphs::of(page, &for_text));
        if text.len() > TEXT_BYTES {
            return send(REFUSAL, [0; 2], too_much_text().as_bytes());
        }
        send(TEXT, [0; 2], text.as_bytes())?;
        if let Some((grid, rgb)) = image_config.map(|image_config| draw(page, image_config, &for_images)) {
            send(IMAGE, grid, &rgb)?;
        }
    }
    send(END, [0; 2], &[])
}

fn open(bytes: Vec<u8>, is_drawn: bool) -> Result<Pdf, String> {
    // What is cut off would otherwise read as empty pages.
    if !bytes.windows(5).rev().any(|window| window == b"%%EOF") {
        return Err("is damaged: it ends early".into());
    }
    let pdf = Pdf::new(bytes).map_err(|cause| match cause {
        LoadPdfError::Decryption(DecryptionError::PasswordProtected) => "needs a password; save a copy without one",
        LoadPdfError::Decryption(_) => "is encrypted in a way that cannot be read",
        LoadPdfError::Invalid => "is damaged",
    })?;
    match (pdf.pages().len(), if is_drawn { MOST_DRAWN_PAGES } else { MOST_PAGES }) {
        (0, _) => Err("is damaged: it has no pages".into()),
        (pages, most) if pages > most => Err(format!("has {pages} pages, and the most is {most}; send a part of it")),
        _ => Ok(pdf),
    }
}

/// At 144 dots an inch, or as near as the model allows.
fn draw<'a>(page: &'a Page<'a>, image_config: ImageConfig, cache: &RenderCache<'a>) -> ([usize; 2], Vec<u8>) {
    let (width, height) = page.render_dimensions();
    let grid = image_config.grid([height, width].map(|points| (2.0 * points).clamp(1.0, 1e6) as usize));
    // The renderer cuts its size down to whole pixels.
    let scale = |tokens: usize, points: f32| ((tokens * image_config.side) as f32 + 0.1) / points;
    let settings = PixmapSettings { x_scale: scale(grid[1], width), y_scale: scale(grid[0], height), bg_color: WHITE };
    let pixels = hayro::render(page, cache, &InterpreterSettings::default(), &RenderSettings::default(), &settings);
    (grid, pixels.data().iter().flat_map(|pixel| [pixel.r, pixel.g, pixel.b]).collect())
}
