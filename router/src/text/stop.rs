//! Finds stop strings in text that arrives in pieces.

use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;

/// A streaming matcher for one sequence's stop strings.
pub struct StopStrings {
    stops: Arc<[String]>,
    /// Whether the output ends with the stop string, or just before it.
    keep_stop: bool,
    /// The end of the text so far, from the first place where a stop string could still begin.
    /// It is held back from the output unless `keep_stop` is set.
    tail: String,
}

impl StopStrings {
    /// None of `stops` may be empty.
    pub fn new(stops: Arc<[String]>, keep_stop: bool) -> Self {
        Self { stops, keep_stop, tail: String::new() }
    }

    /// Adds text, and returns the text that is now certain to be in the output.
    ///
    /// The result is `Break`, with the stop string's index, if the output ends here. Unless `may_stop` is set, matches
    /// that end in this piece are ignored.
    pub fn push(&mut self, piece: &str, may_stop: bool) -> ControlFlow<(String, usize), String> {
        let old_length = self.tail.len();
        self.tail.push_str(piece);

        // The match that ends first wins, so the result does not depend on how the text was split.
        let matches = self.stops.iter().enumerate().filter(|_| may_stop).filter_map(|(index, stop)| {
            // A match that starts before this offset would have ended in an earlier piece.
            let first_new = (old_length + 1).saturating_sub(stop.len());
            let from = (first_new..=self.tail.len()).find(|&from| self.tail.is_char_boundary(from))?;
            let start = from + self.tail[from..].find(stop.as_str())?;
            Some((start + stop.len(), start, index))
        });
        if let Some((end, start, index)) = matches.min() {
            let final_text = if self.keep_stop { old_length..end } else { 0..start };
            return ControlFlow::Break((mem::take(&mut self.tail)[final_text].to_owned(), index));
        }

        let could_begin = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.tail[start..]));
        let undecided = self.tail.char_indices().map(|(start, _)| start).find(could_begin);
        let decided = self.tail.drain(..undecided.unwrap_or(self.tail.len()));
        ControlFlow::Continue(if self.keep_stop { piece.to_owned() } else { decided.collect() })
    }

    /// The index of the stop string that equals `text`, if there is one.
    pub fn position(&self, text: &str) -> Option<usize> {
        self.stops.iter().position(|stop| stop == text)
    }

    /// Returns the text that is still held back, for an output that ends without a stop string.
    pub fn finish(&mut self) -> String {
        if self.keep_stop { String::new() } else { mem::take(&mut self.tail) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// The whole output, and whether a stop string ended it.
    fn streamed(pieces: &[String], stops: &[String], keep_stop: bool) -> (String, bool) {
        let mut matcher = StopStrings::new(stops.into(), keep_stop);
        let mut output = String::new();
        for piece in pieces {
            match matcher.push(piece, true) {
                ControlFlow::Continue(text) => output += &text,
                ControlFlow::Break((text, _)) => return (output + &text, true),
            }
        }
        (output + &matcher.finish(), false)
    }

    fn naive(text: &str, stops: &[String], keep_stop: bool) -> (String, bool) {
        let mut output = String::new();
        for next in text.chars() {
            output.push(next);
            let matched = stops.iter().filter(|stop| output.ends_with(stop.as_str()));
            if let Some(longest) = matched.map(String::len).max() {
                output.truncate(output.len() - if keep_stop { 0 } else { longest });
                return (output, true);
            }
        }
        (output, false)
    }

    #[test]
    fn text_is_held_back_only_while_it_could_match() {
        let mut matcher = StopStrings::new(["Lond".to_owned()].into(), false);
        assert_eq!(matcher.push("to Lo", true), ControlFlow::Continue("to ".into()));
        assert_eq!(matcher.push("ire or", true), ControlFlow::Continue("Loire or".into()));
        assert_eq!(matcher.push(" London", true), ControlFlow::Break((" ".into(), 0)));
    }

    #[test]
    fn a_match_that_ends_before_stopping_is_allowed_never_stops() {
        let mut matcher = StopStrings::new(["海海".to_owned()].into(), false);
        assert!(matcher.push("海海", false).is_continue());
        assert_eq!(matcher.push("a海", true), ControlFlow::Continue("海海a".into()));
        assert_eq!(matcher.push("海", true), ControlFlow::Break((String::new(), 0)));
    }

    proptest! {
        #![proptest_config(crate::fixed_seed(1024))]

        #[test]
        fn the_output_does_not_depend_on_the_pieces(
            pieces in vec("[ab海]{0,4}", 0..8),
            stops in vec("[ab海]{1,5}", 0..4),
            keep_stop: bool,
        ) {
            let expected = naive(&pieces.concat(), &stops, keep_stop);
            prop_assert_eq!(streamed(&pieces, &stops, keep_stop), expected);
        }
    }
}
