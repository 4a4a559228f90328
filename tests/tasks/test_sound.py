import io
import json

import av
import numpy as np
import pytest
import soundfile
from support.task_models import SPEECH, encoded, noise

from snell import ArgumentError
from snell.tasks.speech.sound import read

FORMATS = [
    ("wav", "pcm_s16le", 8000),
    ("wav", "pcm_s24le", 96_000),
    ("wav", "pcm_mulaw", 8000),
    ("aiff", "pcm_s16be", 22_050),
    ("flac", "flac", 44_100),
    ("mp3", "mp3", 44_100),
    ("ogg", "libopus", 48_000),
    ("webm", "libopus", 48_000),
    ("mp4", "aac", 44_100),
    ("adts", "aac", 32_000),
    ("ipod", "alac", 44_100),
]


def decoded(sound, rate=None, max_seconds=60):
    return read(sound, 16_000, rate, max_seconds)


def tone(rate, pitch=440, seconds=2):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(rate * seconds) / rate)


def amplitude(samples, pitch=440):
    """In one second, away from the ends."""
    return abs(np.fft.rfft(samples[8000:24_000])[pitch]) / 8000


def test_a_path_its_bytes_and_a_file_give_what_libsndfile_reads():
    expected, data = soundfile.read(SPEECH, dtype="float32")[0], SPEECH.read_bytes()
    unknown_size = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    for sound in (SPEECH, str(SPEECH), data, io.BytesIO(data), unknown_size):
        np.testing.assert_array_equal(decoded(sound), expected)


@pytest.mark.parametrize(("container", "codec", "rate"), FORMATS)
def test_a_format_gives_the_mean_of_its_channels_at_the_models_rate(container, codec, rate):
    stereo = np.stack([tone(rate), tone(rate, 1000)], 1)
    samples = decoded(encoded(stereo, container, codec, rate))
    assert len(samples) / 16_000 == pytest.approx(2, abs=0.07)
    assert [amplitude(samples, x) for x in (440, 1000)] == pytest.approx([0.25, 0.25], abs=0.02)


def test_a_videos_sound_is_read_and_a_silent_film_is_refused():
    def film(has_sound):
        with av.open(file := io.BytesIO(), "w", "mp4") as output:
            pictures = output.add_stream("mpeg4", 1, width=16, height=16)
            if has_sound:
                sound = output.add_stream("aac", 16_000, layout="mono")
                frame = av.AudioFrame.from_ndarray(np.float32([tone(16_000)]), "flt", "mono")
                frame.sample_rate, frame.pts = 16_000, 0
                output.mux([*sound.encode(frame), *sound.encode(None)])
            black = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            for picture in (*[black] * 9, None):
                output.mux(pictures.encode(picture))
        return file.getvalue()

    assert amplitude(decoded(film(has_sound=True))) == pytest.approx(0.5, abs=0.02)
    with pytest.raises(ArgumentError, match="has no sound"):
        decoded(film(has_sound=False))


def test_an_array_is_resampled_without_aliasing():
    samples = decoded(tone(48_000) + tone(48_000, 15_000), rate=48_000)
    assert len(samples) == 32_000
    assert [amplitude(samples, x) for x in (440, 1000)] == pytest.approx([0.5, 0], abs=1e-3)


def test_files_that_were_joined_are_read_whole_though_their_rates_differ():
    joined = b"".join(encoded(tone(rate), "mp3", "mp3", rate) for rate in (44_100, 44_100, 22_050))
    assert len(decoded(joined)) / 16_000 == pytest.approx(6, abs=0.3)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("mp4", "aac"), ("webm", "libopus"), ("mp3", "mp3")],
)
def test_a_file_that_is_cut_short_is_refused(container, codec):
    data = encoded(noise(6), container, codec)
    with pytest.raises(ArgumentError, match="damaged"):
        decoded(data[: len(data) // 2])


def test_a_flipped_bit_is_found_where_there_is_a_checksum():
    data = bytearray(encoded(noise(3), "flac", "flac"))
    data[len(data) // 2] ^= 4
    with pytest.raises(ArgumentError, match="damaged"):
        decoded(bytes(data))


@pytest.mark.parametrize(
    ("sound", "rate", "problem"),
    [
        (b"", None, "can't be read as sound"),
        (b"RIFF", None, "can't be read as sound"),
        (json.dumps(list(range(999))).encode(), None, "can't be read as sound"),
        ("missing.wav", None, "No such file"),
        ("http://localhost/a.wav", None, "No such file"),
        (SPEECH, 8000, "states its own rate"),
        (SPEECH.read_bytes()[:4] + bytes(4) + SPEECH.read_bytes()[8:44], None, "no sound"),
        (encoded(np.full(99, np.nan)), None, "aren't finite"),
        (encoded(np.zeros(99), rate=10), None, "at 10 Hz"),
        (np.zeros(99, np.int16), None, "floats from -1 to 1"),
        (np.zeros((2, 999)), None, r"\(samples, channels\)"),
        (np.zeros(99), 0, "a rate is from"),
        (np.zeros(61_000), 1000, "limit of 60 s"),
        ([0.1], None, "not list"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_isnt_sound_is_refused(sound, rate, problem):
    with pytest.raises(ArgumentError, match=problem):
        decoded(sound, rate)


def test_a_sound_past_the_limit_is_refused_before_it_is_decoded(monkeypatch):
    data = encoded(np.zeros(8000 * 100), "flac", "flac", 8000)
    assert len(decoded(data, max_seconds=100)) == 1_600_000
    monkeypatch.setattr("snell.tasks.speech.ffmpeg._joined", None)
    with pytest.raises(ArgumentError, match="longer than the limit of 60 s"):
        decoded(data)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encoded(tone(16_000), "mp3", "mp3"))
    (tmp_path / name).write_text(text)
    for sound in (name, text.encode()):
        with pytest.raises(ArgumentError, match="can't be read as sound"):
            decoded(sound)
