//! Turns the scheduler's events for one sequence into text.

use std::iter::zip;
use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{Stream, TryStreamExt, stream};
use opentelemetry::Context;
use tokio::sync::mpsc::Receiver;

use super::{Error, FinishReason, GeneratedToken, Generator, Options, Output, Slot, Summary, telemetry};
use crate::engine::Queue;
use crate::protocol::Token;
use crate::scheduler::{End, Event, Prompt, Request};
use crate::text::{Detokenizer, StopStrings, Vocabulary};
use crate::traces;

/// One answer in the making. Dropping it cancels the work.
pub struct Generation {
    events: Receiver<Event>,
    queue: Queue,
    vocabulary: Arc<Vocabulary>,
    detokenizer: Detokenizer,
    stop_strings: StopStrings,
    keep_stop: bool,
    min_tokens: usize,
    eos_ids: Vec<u32>,
    decoded_characters: usize,
    /// As it would be if the answer were cut off now.
    summary: Summary,
    last_token: Option<Instant>,
    has_ended: bool,
    /// Its span ends when this is dropped.
    trace: Context,
    slot: Arc<Slot>,
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.has_ended {
            telemetry::cancelled(&self.summary, &self.slot.label);
        }
    }
}

impl Generation {
    /// Queues a request, and returns a generation for each of its choices.
    pub(super) fn start_all(generator: &Generator, slot: Slot, request: Request, options: &Options) -> Vec<Self> {
        let (slot, now) = (Arc::new(slot), Instant::now());
        let vocabulary = generator.tokenizer.vocabulary();
        let begin = |(prompt, seed): (&Prompt, u64)| {
            let detokenizer = Detokenizer::new(vocabulary.clone(), &prompt.tokens, options.keep_special);
            let summary = Summary {
                reason: FinishReason::Length,
                prompt_tokens: prompt.tokens.len(),
                cached_tokens: 0,
                generated_tokens: 0,
                accepted_drafts: 0,
                max_new_tokens: prompt.max_new_tokens,
                seed: (request.sampling.temperature > 0.0).then_some(seed),
                arrived: slot.arrived,
                queued: now,
                started: now,
                finished: now,
            };
            telemetry::queued(&summary);
            (detokenizer.keeping(&options.markers), summary)
        };
        let choices: Vec<_> = request.choices().map(begin).collect();
        let traces: Vec<_> = choices.iter().map(|_| traces::begin(&slot.trace, "generation")).collect();
        let receivers = generator.queue.submit(request, &traces);
        let generation = |((detokenizer, summary), (events, trace))| Self {
            events,
            queue: generator.queue.clone(),
            vocabulary: vocabulary.clone(),
            detokenizer,
            stop_strings: StopStrings::new(options.stop.clone(), options.keep_stop),
            keep_stop: options.keep_stop,
            min_tokens: options.min_tokens as usize,
            eos_ids: generator.tokenizer.eos_ids().to_vec(),
            decoded_characters: 0,
            summary,
            last_token: None,
            has_ended: false,
            trace,
            slot: slot.clone(),
        };
        zip(choices, zip(receivers, traces)).map(generation).collect()
    }

    /// One output for each token, or a single one if no token was asked for. The stream ends after
    /// the output that has the summary, or after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Output, Error>> + Send {
        stream::try_unfold(Some(self), |generation| async {
            let Some(mut generation) = generation else {
                return Ok(None);
            };
            let output = generation.next().await;
            let output =
                output.inspect_err(|error| telemetry::failed(error, &generation.slot.label, &generation.trace));
            generation.has_ended = !matches!(output, Ok(Output { summary: None, .. }));
            // Dropped before the last output is sent, so that the client's next request finds room.
            Ok(Some((output?, (!generation.has_ended).then_some(generation))))
        })
    }

    /// The whole answer.
    pub async fn collect(self) -> Result<(Output, Summary), Error> {
        let append = |mut whole: Output, next| async {
            whole.append(next);
            Ok(whole)
        };
        let whole = self.into_stream().try_fold(Output::default(), append).await?;
        let summary = whole.summary.ok_or(Error::Interrupted)?;
        Ok((whole, summary))
    }

    async fn next(&mut self) -> Result<Output, Error> {
        let mut output = Output::default();
        while output.tokens.is_empty() && output.summary.is_none() {
            let event = self.events.recv().await;
            match event.ok_or_else(|| if self.queue.is_served() { Error::Unread } else { Error::Interrupted })? {
                Event::Started { cached_tokens } => {
                    self.summary.cached_tokens = cached_tokens;
                    self.summary.started = Instant::now();
                    telemetry::started(&self.summary, &self.trace);
                }
                Event::Progress(progress) => {
                    output.prompt_scores.extend(progress.scored);
                    self.summary.accepted_drafts += usize::from(progress.was_drafted);
                    let mut reason = progress.end.map(|_| FinishReason::Length);
                    if let Some(token) = progress.sampled {
                        self.last_token = Some(telemetry::token(&self.summary, self.last_token));
                        let generated;
                        (generated, reason) = self.decode(token, progress.end);
                        output.tokens.push(generated);
                    }
                    output.summary = reason.map(|reason| self.finish(reason));
                }
                Event::Failed(message) => return Err(Error::Failed(message)),
            }
        }
        Ok(output)
    }

    fn decode(&mut self, token: Token, end: Option<End>) -> (GeneratedToken, Option<FinishReason>) {
        let is_cut = end == Some(End::StopToken) && !self.keep_stop;
        let mut decoded = if is_cut { String::new() } else { self.detokenizer.push(token.id) };
        if end.is_some() {
            decoded += &self.detokenizer.finish();
        }
        let may_stop = self.summary.generated_tokens >= self.min_tokens;
        let (text, reason) = match (self.stop_strings.push(&decoded, may_stop), end) {
            (ControlFlow::Break((text, index)), _) => (text, Some(FinishReason::Stop(Some(index)))),
            (ControlFlow::Continue(text), None) => (text, None),
            (ControlFlow::Continue(text), Some(end)) => {
                let reason = match end {
                    End::Length => FinishReason::Length,
                    End::StopToken if self.eos_ids.contains(&token.id) => FinishReason::EndOfSequence,
                    End::StopToken => FinishReason::Stop(self.stop_strings.position(&self.vocabulary.text(token.id))),
                };
                (text + &self.stop_strings.finish(), Some(reason))
            }
        };
        self.summary.generated_tokens += 1;
        let next_offset = self.decoded_characters + decoded.chars().count();
        let offset = mem::replace(&mut self.decoded_characters, next_offset);
        (GeneratedToken { token, text, offset }, reason)
    }

    fn finish(&self, reason: FinishReason) -> Summary {
        let summary = Summary { reason, finished: Instant::now(), ..self.summary };
        telemetry::finished(&summary, &self.slot.label, &self.trace);
        summary
    }
}
