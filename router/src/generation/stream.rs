//! The token stream of one sequence: it detokenises the scheduler's events and applies the stop strings.

use std::iter::zip;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{Stream, TryStreamExt, stream};
use opentelemetry::Context;
use tokio::sync::mpsc::Receiver;

use super::error::Error;
use super::options::{Options, StopDetector};
use super::output::{FinishReason, GeneratedToken, Output, Summary};
use super::slot::RequestSlot;
use super::telemetry;
use crate::engine::RequestQueue;
use crate::protocol::Token;
use crate::scheduler::{Event, Progress, Request, StopReason};
use crate::text::{Detokenizer, StopStrings, Tokenizer, Vocabulary};
use crate::traces;

/// A generation in progress: one choice of one prompt. Dropping it cancels the sequence.
pub struct Generation {
    events: Receiver<Event>,
    queue: RequestQueue,
    vocabulary: Arc<Vocabulary>,
    detokenizer: Detokenizer,
    stop_strings: StopStrings,
    stop_detector: Option<Box<dyn StopDetector>>,
    keep_stop: bool,
    min_tokens: usize,
    eos_ids: Vec<u32>,
    num_decoded_chars: usize,
    /// The summary so far. `finish` sets its reason and its end time.
    summary: Summary,
    last_token_at: Option<Instant>,
    has_ended: bool,
    /// The generation's trace context. Its span ends when this is dropped.
    trace: Context,
    slot: Arc<RequestSlot>,
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.has_ended {
            telemetry::record_cancelled(&self.summary, &self.slot.label);
        }
    }
}

impl Generation {
    /// Queues a request, and returns a generation for each of its choices.
    pub(super) fn start_all(
        queue: &RequestQueue,
        tokenizer: &Tokenizer,
        slot: RequestSlot,
        request: Request,
        options: &Options,
    ) -> Vec<Self> {
        let slot = Arc::new(slot);
        let now = Instant::now();
        let vocabulary = tokenizer.vocabulary();

        // All that depends on the prompts is made first, because submitting gives the request away.
        let mut choices = Vec::new();
        let mut traces = Vec::new();
        for (prompt, seed) in request.choices() {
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
            telemetry::record_queued(&summary);
            choices.push((detokenizer.with_kept_special(&options.markers), summary));
            traces.push(traces::start_span(&slot.trace, "generation"));
        }
        let receivers = queue.submit(request, &traces);

        let mut generations = Vec::new();
        for ((detokenizer, summary), (events, trace)) in zip(choices, zip(receivers, traces)) {
            generations.push(Self {
                events,
                queue: queue.clone(),
                vocabulary: vocabulary.clone(),
                detokenizer,
                stop_strings: StopStrings::new(options.stop.clone(), options.keep_stop),
                stop_detector: options.stop_detector.as_ref().map(|detector| detector.for_new_choice()),
                keep_stop: options.keep_stop,
                min_tokens: options.min_tokens as usize,
                eos_ids: tokenizer.eos_ids().to_vec(),
                num_decoded_chars: 0,
                summary,
                last_token_at: None,
                has_ended: false,
                trace,
                slot: slot.clone(),
            });
        }
        generations
    }

    /// Streams one output for each token, or a single output if no token was asked for.
    ///
    /// The stream ends after the output that has the summary, or after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Output, Error>> + Send {
        stream::try_unfold(Some(self), |generation| async {
            let Some(mut generation) = generation else {
                return Ok(None);
            };
            match generation.next_output().await {
                Ok(output) if output.summary.is_none() => Ok(Some((output, Some(generation)))),
                Ok(last_output) => {
                    // The generation is dropped before its last output is sent, so that its slot is free for the
                    // client's next request.
                    generation.has_ended = true;
                    Ok(Some((last_output, None)))
                }
                Err(error) => {
                    telemetry::record_failed(&error, &generation.slot.label, &generation.trace);
                    generation.has_ended = true;
                    Err(error)
                }
            }
        })
    }

    /// Collects the stream into one output.
    pub async fn collect(self) -> Result<(Output, Summary), Error> {
        let append = |mut whole: Output, next| async {
            whole.append(next);
            Ok(whole)
        };
        let whole = self.into_stream().try_fold(Output::default(), append).await?;
        let summary = whole.summary.ok_or(Error::Interrupted)?;
        Ok((whole, summary))
    }

    /// Reads events until there is a token or the generation has finished.
    async fn next_output(&mut self) -> Result<Output, Error> {
        let mut output = Output::default();
        while output.tokens.is_empty() && output.summary.is_none() {
            match self.events.recv().await {
                Some(Event::Started { cached_tokens }) => {
                    self.summary.cached_tokens = cached_tokens;
                    self.summary.started = Instant::now();
                    telemetry::record_started(&self.summary, &self.trace);
                }
                Some(Event::Progress(progress)) => self.add_progress(progress, &mut output),
                Some(Event::Failed(message)) => return Err(Error::Failed(message)),
                None if self.queue.is_closed() => return Err(Error::Interrupted),
                // The step loop is alive, so it closed the channel because the channel was full.
                None => return Err(Error::ClientTooSlow),
            }
        }
        output.cached_tokens = self.summary.cached_tokens;
        Ok(output)
    }

    fn add_progress(&mut self, progress: Progress, output: &mut Output) {
        output.prompt_logprobs.extend(progress.prompt_logprobs);
        if progress.was_drafted {
            self.summary.accepted_drafts += 1;
        }
        let finish_reason = match progress.sampled {
            Some(token) => {
                let now = Instant::now();
                telemetry::record_token(&self.summary, now, self.last_token_at);
                self.last_token_at = Some(now);
                let (generated, finish_reason) = self.detokenize(token, progress.stop_reason);
                output.tokens.push(generated);
                finish_reason
            }
            // Only a request for no new tokens stops without sampling.
            None => progress.stop_reason.map(|_| FinishReason::Length),
        };
        output.summary = finish_reason.map(|reason| self.finish(reason));
    }

    /// Turns a token into text, and returns the finish reason if the generation ends with it.
    fn detokenize(&mut self, token: Token, stop_reason: Option<StopReason>) -> (GeneratedToken, Option<FinishReason>) {
        let is_hidden = stop_reason == Some(StopReason::StopToken) && !self.keep_stop;
        let mut decoded = if is_hidden { String::new() } else { self.detokenizer.push(token.id) };
        if stop_reason.is_some() {
            decoded += &self.detokenizer.finish();
        }
        let (text, finish_reason) = match (self.find_stop_string(&decoded, stop_reason.is_some()), stop_reason) {
            (ControlFlow::Break((text, index)), _) => (text, Some(FinishReason::Stop(Some(index)))),
            (ControlFlow::Continue(text), None) => (text, None),
            (ControlFlow::Continue(text), Some(stop_reason)) => {
                let finish_reason = self.finish_reason(stop_reason, token.id);
                (text + &self.stop_strings.finish(), Some(finish_reason))
            }
        };
        self.summary.generated_tokens += 1;
        let offset = self.num_decoded_chars;
        self.num_decoded_chars += decoded.chars().count();
        (GeneratedToken { token, text, offset }, finish_reason)
    }

    /// Returns the text that is now certain, and with `Break` the index of the stop string that ends the generation.
    fn find_stop_string(&mut self, decoded: &str, is_last: bool) -> ControlFlow<(String, usize), String> {
        let Some(detector) = &mut self.stop_detector else {
            return self.stop_strings.push(decoded, self.summary.generated_tokens >= self.min_tokens);
        };
        match detector.push(decoded, is_last) {
            Some(index) => ControlFlow::Break((decoded.into(), index)),
            None => ControlFlow::Continue(decoded.into()),
        }
    }

    fn finish_reason(&self, stop_reason: StopReason, last_token: u32) -> FinishReason {
        match stop_reason {
            StopReason::Length => FinishReason::Length,
            StopReason::StopToken if self.eos_ids.contains(&last_token) => FinishReason::EndOfSequence,
            // The token may stand for a stop string that spells a special token.
            StopReason::StopToken => FinishReason::Stop(self.stop_strings.position(&self.vocabulary.text(last_token))),
        }
    }

    fn finish(&self, reason: FinishReason) -> Summary {
        let summary = Summary { reason, finished: Instant::now(), ..self.summary };
        telemetry::record_finished(&summary, &self.slot.label, &self.trace);
        summary
    }
}
