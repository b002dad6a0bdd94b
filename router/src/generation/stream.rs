//! Turns the scheduler's events for one sequence into text.

use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{Stream, TryStreamExt, stream};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Error, FinishReason, GeneratedToken, Generator, Options, Output, Slot, Summary};
use crate::protocol::Token;
use crate::scheduler::{End, Event, Request};
use crate::text::{Detokenizer, StopStrings};

/// One answer in the making. Dropping it cancels the work.
pub struct Generation {
    events: UnboundedReceiver<Event>,
    detokenizer: Detokenizer,
    stop_strings: StopStrings,
    keep_stop: bool,
    eos_ids: Vec<u32>,
    decoded_characters: usize,
    /// As it would be if the answer were cut off now.
    summary: Summary,
    _slot: Arc<Slot>,
}

impl Generation {
    pub(super) fn start(generator: &Generator, slot: Arc<Slot>, request: Request, options: &Options) -> Self {
        let vocabulary = generator.tokenizer.vocabulary().clone();
        let now = Instant::now();
        Self {
            detokenizer: Detokenizer::new(vocabulary, &request.prompt, options.keep_special),
            stop_strings: StopStrings::new(options.stop.clone(), options.keep_stop),
            keep_stop: options.keep_stop,
            eos_ids: generator.tokenizer.eos_ids().to_vec(),
            decoded_characters: 0,
            summary: Summary {
                reason: FinishReason::Length,
                prompt_tokens: request.prompt.len(),
                cached_tokens: 0,
                generated_tokens: 0,
                accepted_drafts: 0,
                max_new_tokens: request.max_new_tokens,
                seed: (request.sampling.temperature > 0.0).then_some(request.sampling.seed),
                arrived: slot.arrived,
                queued: now,
                started: now,
                finished: now,
            },
            _slot: slot,
            events: generator.queue.submit(request),
        }
    }

    /// One output for each token, or a single one if no token was asked for. The stream ends after
    /// the output that has the summary, or after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Output, Error>> + Send {
        stream::try_unfold(Some(self), |generation| async {
            let Some(mut generation) = generation else {
                return Ok(None);
            };
            let output = generation.next().await.inspect_err(|error| tracing::error!("{error}"))?;
            // Dropped before the last output is sent, so that the client's next request finds room.
            let rest = output.summary.is_none().then_some(generation);
            Ok(Some((output, rest)))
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
            match self.events.recv().await.ok_or(Error::Interrupted)? {
                Event::Started { cached_tokens } => {
                    self.summary.cached_tokens = cached_tokens;
                    self.summary.started = Instant::now();
                }
                Event::Progress(progress) => {
                    output.prompt_scores.extend(progress.scored);
                    self.summary.accepted_drafts += usize::from(progress.was_drafted);
                    let mut reason = progress.end.map(|_| FinishReason::Length);
                    if let Some(token) = progress.sampled {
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
        let (text, reason) = match (self.stop_strings.push(&decoded), end) {
            (ControlFlow::Break(text), _) => (text, Some(FinishReason::Stop)),
            (ControlFlow::Continue(text), None) => (text, None),
            (ControlFlow::Continue(text), Some(end)) => {
                let reason = match end {
                    End::Length => FinishReason::Length,
                    End::StopToken if self.eos_ids.contains(&token.id) => FinishReason::EndOfSequence,
                    End::StopToken => FinishReason::Stop,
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
        tracing::info!(
            prompt_tokens = summary.prompt_tokens,
            cached_tokens = summary.cached_tokens,
            generated_tokens = summary.generated_tokens,
            accepted_drafts = summary.accepted_drafts,
            total_time = ?(summary.finished - summary.arrived),
            validation_time = ?(summary.queued - summary.arrived),
            queue_time = ?(summary.started - summary.queued),
            inference_time = ?(summary.finished - summary.started),
            "Success"
        );
        summary
    }
}
