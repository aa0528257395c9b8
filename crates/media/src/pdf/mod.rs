//! PDFs are read by a child process, which may hang, swell or crash at no cost to the server.
//!
//! Its input is three numbers and then the file. Its output is records: a kind, three numbers, and as many bytes as
//! the last of them says.

mod child;
mod glyphs;
mod layout;

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use dewar_program::{Image, ImageConfig, Sizing};

pub use child::serve_reader;

use crate::prepare::prepare;
use crate::{Error, Page};

/// `docs/images.md` lists these for users.
const MOST_PAGES: usize = 1000;
const MOST_DRAWN_PAGES: usize = 100;
const PAGE_PIXELS: usize = 1 << 20;
const TEXT_BYTES: usize = 16 << 20;
const PAGE_TIME: Duration = Duration::from_secs(10);
const WHOLE_TIME: Duration = Duration::from_secs(120);
const MEMORY_BYTES: u64 = 1 << 30;

const TEXT: usize = 0;
const IMAGE: usize = 1;
const REFUSAL: usize = 2;
const END: usize = 3;

pub struct PdfReader {
    /// A program that calls `serve_reader`, and its arguments.
    pub command: Vec<OsString>,
    /// Of a process. Not every system enforces a limit.
    pub resident_bytes: fn(u32) -> Option<u64>,
}

fn write_numbers(out: &mut impl Write, numbers: &[usize]) -> io::Result<()> {
    numbers.iter().try_for_each(|&number| out.write_all(&(number as u32).to_le_bytes()))
}

fn read_numbers<const N: usize>(input: &mut impl Read) -> io::Result<[usize; N]> {
    let mut bytes = [[0; 4]; N];
    input.read_exact(bytes.as_flattened_mut()).map(|()| bytes.map(|bytes| u32::from_le_bytes(bytes) as usize))
}

type Record = ([usize; 4], Vec<u8>);

fn read_record(input: &mut impl Read) -> Option<Record> {
    let head @ [.., len] = read_numbers::<4>(input).ok().filter(|&[.., len]| len <= TEXT_BYTES)?;
    let mut bytes = vec![0; len];
    input.read_exact(&mut bytes).ok().map(|()| (head, bytes))
}

/// The side of a token, and the least and the most pixels. Pages are drawn just as Qwen takes them, and are resized
/// afterwards for other models.
fn drawing_sizes(ImageConfig { side, most_pixels, sizing, .. }: ImageConfig) -> [usize; 3] {
    if let Sizing::Nearest { least_pixels } = sizing { [side, least_pixels, most_pixels] } else { [1, 0, PAGE_PIXELS] }
}

fn drawn_page(rgb: Vec<u8>, grid: [usize; 2], image_config: ImageConfig) -> Image {
    if let Sizing::Nearest { .. } = image_config.sizing {
        Image::new(grid, rgb)
    } else {
        prepare(rgb, grid, image_config)
    }
}

impl PdfReader {
    pub(crate) fn read(&self, bytes: &[u8], image_config: Option<ImageConfig>) -> Result<Vec<Page>, Error> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // Ctrl-C in an agent's terminal is not meant for it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.spawn().map_err(|cause| Error::NoReader(cause.to_string()))?;
        let (mut input, mut output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let image_config = image_config.map(|own| own.within(PAGE_PIXELS));
        let sizes = image_config.map_or([0; 3], drawing_sizes);
        std::thread::scope(|scope| {
            let (sender, records) = mpsc::sync_channel(0);
            scope.spawn(move || write_numbers(&mut input, &sizes).and_then(|()| input.write_all(bytes)));
            scope.spawn(move || {
                std::iter::from_fn(|| read_record(&mut output)).try_for_each(|record| sender.send(record))
            });
            let pages = self.gather(&child, &records, image_config);
            let _ = (child.kill(), child.wait());
            pages.map_err(Error::Pdf)
        })
    }

    fn gather(
        &self,
        child: &Child,
        records: &mpsc::Receiver<Record>,
        image_config: Option<ImageConfig>,
    ) -> Result<Vec<Page>, String> {
        let (began, mut last_news, mut pages, mut text_bytes) = (Instant::now(), Instant::now(), Vec::<Page>::new(), 0);
        let crashed = || format!("is damaged, or takes more than {} MiB to read", MEMORY_BYTES >> 20);
        loop {
            if last_news.elapsed() > PAGE_TIME || began.elapsed() > WHOLE_TIME {
                return Err(format!("takes too long to read: {PAGE_TIME:?} for a page, or {WHOLE_TIME:?} in all"));
            }
            let ([kind, rows, columns, len], bytes) = match records.recv_timeout(Duration::from_millis(50)) {
                Ok(record) => record,
                Err(mpsc::RecvTimeoutError::Timeout) if (self.resident_bytes)(child.id()) < Some(MEMORY_BYTES) => {
                    continue;
                }
                Err(_) => return Err(crashed()),
            };
            last_news = Instant::now();
            let fits = |image_config: ImageConfig| {
                let [side, least, most] = drawing_sizes(image_config);
                (1..=ImageConfig::nearest(side, least, most).most_tokens()).contains(&(rows * columns))
                    && len == 3 * rows * columns * side.pow(2)
            };
            let count = pages.len();
            match (kind, pages.last_mut()) {
                (TEXT, _) if text_bytes + len > TEXT_BYTES => return Err(too_much_text()),
                (TEXT, _) if count < MOST_PAGES => {
                    text_bytes += len;
                    pages.push(Page { text: String::from_utf8_lossy(&bytes).into(), image: None });
                }
                (IMAGE, Some(page)) if count <= MOST_DRAWN_PAGES && image_config.is_some_and(fits) => {
                    page.image = image_config.map(|own| Arc::new(drawn_page(bytes, [rows, columns], own)));
                }
                (REFUSAL, _) => return Err(format!("{:.200}", String::from_utf8_lossy(&bytes))),
                (END, _) => return Ok(pages),
                _ => return Err(crashed()),
            }
        }
    }
}

fn too_much_text() -> String {
    format!("has over {} MiB of text", TEXT_BYTES >> 20)
}
