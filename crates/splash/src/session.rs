//! All that is said with one child after it is ready. It has no clock and no pipe, so its tests need neither.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dewar_engine::{Event, Failure, Request, Sink};

use crate::reply::Reply;
use crate::wire::{self, Command, Job};

/// While there are requests. These three are Splash's own figures.
const ASK_EVERY: Duration = Duration::from_secs(10);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const LONGEST_CANCEL: Duration = Duration::from_secs(150);

pub struct Session {
    vocab_size: usize,
    stop_tokens: Vec<u32>,
    replies: BTreeMap<u64, Reply>,
    last_id: u64,
    /// When the child was last heard, or given work after a rest.
    heard: Instant,
    asked: Instant,
    /// For the child, in order.
    pub outbox: Vec<Command>,
    /// The child's latest status, until it is taken.
    pub status: Option<Vec<u8>>,
}

impl Session {
    pub fn new(vocab_size: usize, stop_tokens: Vec<u32>, now: Instant) -> Self {
        let (replies, outbox) = (BTreeMap::new(), vec![Command::Status(0)]);
        Self { vocab_size, stop_tokens, replies, last_id: 0, heard: now, asked: now, outbox, status: None }
    }

    /// The requests that run, and those that wait.
    pub fn counts(&self) -> [usize; 2] {
        [true, false].map(|started| self.replies.values().filter(|reply| reply.has_started() == started).count())
    }

    pub fn submit(&mut self, request: Request, job: Job, sink: Box<dyn Sink>, now: Instant) {
        if self.replies.is_empty() {
            (self.heard, self.asked) = (now, now);
        }
        self.last_id += 1;
        self.replies.insert(self.last_id, Reply::new(request, &job, sink));
        self.outbox.push(Command::Request(Box::new(Job { id: self.last_id, ..job })));
    }

    /// An error says why the child can serve no more.
    pub fn take(&mut self, event: wire::Event, now: Instant) -> Result<(), String> {
        use wire::Event::*;
        self.heard = now;
        let (id, is_last) = match event {
            Status(json) => {
                self.status = Some(json);
                return Ok(());
            }
            Fatal(fault) => return Err(format!("{} ({})", fault.message, fault.code)),
            Ready(_) | Warming { .. } | StartFailed(_) => return Err("it started twice".into()),
            Start(id, _) | Progress(id, ..) | Tokens(id, ..) | Mask(id, _) => (id, false),
            Done(id, _) | Failed(id, _) => (id, true),
        };
        let reply = self.replies.get_mut(&id).ok_or("it spoke of a request that it was not given")?;
        let answer = reply.take(event, (self.vocab_size, &self.stop_tokens), now);
        self.outbox.extend(answer.map_err(|rule| format!("it sent {rule}"))?);
        if is_last {
            self.replies.remove(&id);
            // So that what an idle server reports is up to date.
            self.outbox.extend(self.replies.is_empty().then_some(Command::Status(0)));
        }
        Ok(())
    }

    /// Cancels what nobody waits for, and watches over the child.
    pub fn tend(&mut self, now: Instant) -> Result<(), String> {
        for (&id, reply) in &mut self.replies {
            match reply.cancelled {
                Some(since) if now - since > LONGEST_CANCEL => return Err("it did not end a cancelled request".into()),
                None if reply.is_unwanted() => {
                    reply.cancelled = Some(now);
                    self.outbox.push(Command::Cancel(id));
                }
                _ => {}
            }
        }
        if self.replies.is_empty() {
            return Ok(());
        }
        if now - self.heard > LONGEST_SILENCE {
            return Err(format!("it has been silent for {} s", LONGEST_SILENCE.as_secs()));
        }
        if now - self.asked >= ASK_EVERY {
            self.asked = now;
            self.outbox.push(Command::Status(0));
        }
        Ok(())
    }

    /// Time in which this process did not run, as on a sleeping Mac, is not the child's silence.
    pub fn forgive(&mut self, pause: Duration) {
        self.heard += pause;
        self.replies.values_mut().flat_map(|reply| &mut reply.cancelled).for_each(|since| *since += pause);
    }

    pub fn fail_all(self, failure: &Failure) {
        self.replies.into_values().for_each(|mut reply| reply.end(Event::Failed(failure.clone())));
    }
}

#[cfg(test)]
mod tests {
    use wire::Event::{Mask, Progress, Start, Status, Tokens};
    use wire::{Done, Ending, MaskQuery};

    use super::*;

    struct Client {
        has_left: bool,
    }

    impl Sink for Client {
        fn send(&mut self, _: Event) {}

        fn is_closed(&self) -> bool {
            self.has_left
        }
    }

    /// With one request of three tokens for two more, which came after a long rest.
    fn session(has_left: bool) -> (Session, impl Fn(u64) -> Instant) {
        let (began, request) = (Instant::now(), Request { max_tokens: 2, ..Request::default() });
        let (mut session, at) =
            (Session::new(10, vec![9], began), move |seconds| began + Duration::from_secs(1000 + seconds));
        session.submit(
            request,
            Job { prompt: vec![1; 3], most_tokens: 2, ..Job::default() },
            Box::new(Client { has_left }),
            at(0),
        );
        session.outbox.clear();
        (session, at)
    }

    #[test]
    fn a_slow_child_is_kept_while_it_answers_and_a_silent_one_is_not() {
        let (mut session, at) = session(false);
        for seconds in (20..400).step_by(20) {
            session.tend(at(seconds)).unwrap();
            assert!(matches!(session.outbox.pop(), Some(Command::Status(_))));
            session.take(Status(b"{}".into()), at(seconds)).unwrap();
        }
        session.forgive(Duration::from_secs(100));
        assert!(session.tend(at(510)).is_ok() && session.tend(at(511)).unwrap_err().contains("silent"));
    }

    #[test]
    fn a_child_that_is_deaf_to_a_cancel_is_given_up() {
        let (mut session, at) = session(true);
        session.tend(at(0)).and_then(|()| session.tend(at(1))).unwrap();
        assert!(matches!(session.outbox[..], [Command::Cancel(1)]));
        session.take(Status(b"{}".into()), at(149)).unwrap();
        assert!(session.tend(at(150)).is_ok() && session.tend(at(151)).unwrap_err().contains("cancelled"));
    }

    #[test]
    fn frames_out_of_turn_end_the_child() {
        let done = |ending, prompt_tokens, reply_tokens| {
            let (prefill_time, decode_time) = Default::default();
            wire::Event::Done(
                1,
                Done {
                    ending,
                    prompt_tokens,
                    reply_tokens,
                    prefill_time,
                    decode_time,
                    drafted: 0,
                    accepted: 0,
                    logits: vec![],
                },
            )
        };
        let (start, one) = (|| Start(1, 0), || Tokens(1, 0, vec![5]));
        for mut frames in [
            vec![Start(2, 0)],
            vec![Start(1, 4)],
            vec![start(), start()],
            vec![one()],
            vec![start(), one(), one()],
            vec![start(), Tokens(1, 0, vec![5; 3])],
            vec![start(), Tokens(1, 0, vec![10])],
            vec![start(), Progress(1, 2, Duration::ZERO)],
            vec![start(), Mask(1, MaskQuery { query: 1, words: 1, draft_tokens: vec![] })],
            vec![done(Ending::Stop, 3, 0)],
            vec![start(), one(), done(Ending::Stop, 4, 1)],
            vec![start(), one(), done(Ending::Length, 3, 1)],
            vec![start(), one(), done(Ending::Bounded, 3, 1), one()],
            vec![done(Ending::Cancelled, 3, 0), start()],
        ] {
            let ((mut session, at), last) = (session(false), frames.pop().unwrap());
            frames.into_iter().for_each(|frame| session.take(frame, at(1)).unwrap());
            assert!(session.take(last.clone(), at(1)).is_err(), "{last:?}");
        }
    }
}
