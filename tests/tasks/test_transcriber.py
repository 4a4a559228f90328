import hypothesis
import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import strategies as st
from support import task_models
from support.task_models import SPEECH, noise

from snell import ArgumentError
from snell.tasks import Segment, Transcriber, Transcript
from snell.tasks.speech.mel import spectrogram


class Whispers:
    """Ours, and transformers' own."""

    def __init__(self, model, device):
        self.ours = Transcriber(model, device=device)
        self.theirs = transformers.WhisperForConditionalGeneration.from_pretrained(model)
        self.processor = transformers.WhisperProcessor.from_pretrained(model)

    def segments(self, samples, timestamps=False, translate=False, prompt=None, language=None):
        extractor = self.processor.feature_extractor
        is_long = len(samples) > extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = extractor(samples, sampling_rate=16_000, return_tensors="pt", **whole)
        found = self.theirs.generate(
            features.input_features,
            return_timestamps=timestamps or is_long,
            return_segments=True,
            language=language,
            task="translate" if translate else None,
            prompt_ids=prompt and self.processor.get_prompt_ids(prompt, "pt"),
        )
        return found["segments"][0]

    def assert_agree(self, samples, **options):
        ours, theirs = self.ours.transcribe(samples, **options), []
        for x in self.segments(samples, **options):
            text = self.processor.decode(x["tokens"], skip_special_tokens=True)
            times = np.minimum([float(x["start"]), float(x["end"])], ours.duration)
            theirs += [(text, times)] * bool(text.strip())
        assert [x.text for x in ours.segments] == [text for text, _ in theirs] != []
        if options.get("timestamps") or len(samples) > self.processor.feature_extractor.n_samples:
            times = [(x.start, x.end) for x in ours.segments]
            np.testing.assert_allclose(times, [x for _, x in theirs], atol=0.011)
        return ours


@pytest.fixture(scope="module")
def whispers(tmp_path_factory):
    return Whispers(task_models.shared(task_models.whisper, tmp_path_factory), "reference")


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    return task_models.shared(task_models.ctc, tmp_path_factory)


@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        (2, {}),
        (2, {"language": "German", "timestamps": True}),
        (2, {"translate": True, "prompt": "Hi"}),
        (5.03, {}),
    ],
)
def test_whisper_agrees_with_transformers(whispers, seconds, options):
    found = whispers.assert_agree(noise(seconds), **options)
    assert found.language == "de" or "language" not in options


@hypothesis.given(count=st.integers(400, 200_000))
@hypothesis.settings(max_examples=10)
def test_the_spectrogram_is_transformers(count):
    extractor, samples = transformers.WhisperFeatureExtractor(), noise(13)[:count]
    expected = extractor(samples, sampling_rate=16_000, padding="longest").input_features[0]
    found = spectrogram(samples, extractor.mel_filters.astype(np.float32), extractor.hop_length)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@hypothesis.given(seed=st.integers(0, 2**32 - 1))
@hypothesis.settings(max_examples=15)
def test_the_rules_of_timestamps_are_transformers(whispers, seed):
    rules, config = whispers.ours._model.rules, whispers.theirs.generation_config
    oracle = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    random, said = np.random.default_rng(seed), []
    for _ in range(12):
        logits = random.normal(0, 4, whispers.theirs.config.vocab_size).astype(np.float32)
        logits[config.suppress_tokens] = -np.inf
        expected = oracle(torch.tensor([[0, *said]]), torch.tensor(logits[None]))[0]
        rules.restrict(logits, said, is_timed=True)
        np.testing.assert_array_equal(logits, expected)
        said.append(int(logits.argmax()))


def test_silence_has_no_words(whispers, ctc):
    for model in (whispers.ours, Transcriber(ctc, device="reference")):
        found = model.transcribe(np.zeros(5 * 16_000, np.float32))
        assert (found.text, found.segments, found.duration) == ("", (), 5)
        assert model.transcribe(noise(0.001)).duration == 0.001


def test_what_a_model_cant_do_is_refused(whispers, ctc):
    with pytest.raises(ArgumentError, match="no language 'Klingon', only de, en, fr"):
        whispers.ours.transcribe(SPEECH, language="Klingon")
    with pytest.raises(ArgumentError, match="a temperature is 0 or more"):
        whispers.ours.transcribe(SPEECH, temperature=-1)
    with pytest.raises(ArgumentError, match="can't translate"):
        Transcriber(ctc, device="reference").transcribe(SPEECH, translate=True)


def assert_ctc_agrees(model, samples, device):
    found = Transcriber(model, device=device).transcribe(samples)
    oracle = transformers.pipeline("automatic-speech-recognition", str(model), device="cpu")
    chunks = {"chunk_length_s": 30} if len(samples) > 30 * 16_000 else {}
    expected = oracle(samples, return_timestamps="word", **chunks)["chunks"]
    words = [(x.word, (x.start, x.end)) for segment in found.segments for x in segment.words]
    assert words == [(x["text"], pytest.approx(x["timestamp"])) for x in expected]
    assert len(words) > 2
    assert found.text == " ".join(x["text"] for x in expected)


@pytest.mark.parametrize("seconds", [3.01, 53])
def test_a_ctc_model_agrees_with_transformers_on_words_and_times(ctc, seconds):
    assert_ctc_agrees(ctc, noise(seconds), "reference")


def test_subtitles_have_their_formats():
    segments = Segment(0, 1.2345, " One\n\n<two>"), Segment(59.9996, 3725.5, " a --> b")
    whole = Transcript(segments, "en", 4000)
    assert whole.srt() == (
        "1\n00:00:00,000 --> 00:00:01,234\nOne <two>\n\n"
        "2\n00:01:00,000 --> 01:02:05,500\na -> b\n\n"
    )
    assert whole.vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.234\nOne &lt;two&gt;\n\n"
        "00:01:00.000 --> 01:02:05.500\na --&gt; b\n\n"
    )


def long_speech():
    """Fifty seconds: the one sentence, with pauses of many lengths."""
    sentence = soundfile.read(SPEECH, dtype="float32")[0]
    return np.concatenate([x for n in range(12) for x in (sentence, noise(0.2 * n + 0.1, n) / 99)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "wav2vec2",
            {"do_stable_layer_norm": True, "feat_extract_norm": "layer"},
        ),
        ("hubert", {}),
        ("wavlm", {}),
        ("data2vec-audio", {}),
    ],
)
def test_an_architecture_of_ctc_agrees(family, settings, tmp_path):
    assert_ctc_agrees(task_models.ctc(tmp_path, family, **settings), noise(9), "cpu")


@pytest.mark.slow
def test_the_real_wav2vec2_agrees():
    assert_ctc_agrees("facebook/wav2vec2-base-960h", long_speech()[: 33 * 16_000], "cpu")


@pytest.mark.slow
def test_the_real_whisper_agrees():
    both, sentence = Whispers("openai/whisper-tiny", "cpu"), soundfile.read(SPEECH)[0]
    assert "young man" in both.assert_agree(sentence).text
    both.assert_agree(sentence, timestamps=True, prompt="Austen")
    both.assert_agree(sentence, language="fr", translate=True)
    assert both.assert_agree(long_speech()).language == "en"
    assert both.ours.transcribe(noise(10) / 50).text == ""
