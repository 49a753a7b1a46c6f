"""The speed benchmarks' batches: random tokens in documents of given lengths, or saved rows."""

import numpy as np

# In GPT-2's tokens, of 200 documents of C4 (the Allen Institute for AI, ODC-BY). The mean is 457.
_LENGTHS = """
164 388 48 233 200 133 49 126 124 470 84 304 274 111 49 2558 995 439 370 1665 235 200 338 230 279
411 430 670 381 266 926 1283 55 35 166 179 380 109 312 555 100 335 159 606 61 66 272 156 459 202 509
379 103 328 125 191 133 1151 476 645 593 269 139 5504 111 336 357 548 187 688 75 90 1778 302 164 187
212 1442 427 916 118 228 709 420 866 69 1811 33 84 967 189 1280 387 1282 83 393 121 177 206 98 214
145 406 622 110 57 1122 415 76 106 437 72 98 390 1336 240 76 40 36 153 310 579 201 514 1172 875 68
38 617 257 59 208 204 4203 75 163 740 973 395 379 507 927 376 898 94 311 98 116 319 284 1278 77 842
302 495 168 96 512 234 161 72 321 1134 466 897 612 509 93 1055 47 496 365 37 252 1304 145 64 219 121
71 468 1079 196 553 146 147 701 3383 164 227 581 87 1267 207 288 182 88 76 23 375
"""


def batch(job, step):
    """The five arrays of a `Batch`, by name. A job may have `rows`, a file with such arrays for
    several steps; or be `packed` with web pages, or with documents of one `length`. Otherwise a row
    is one document."""
    if "rows" in job:
        return {name: x[step % len(x)] for name, x in np.load(job["rows"]).items()}
    generator, seq_len = np.random.default_rng(step), job["data"]["seq_len"]
    begins = np.zeros((job["data"]["batch_size"], seq_len + 1), bool)
    if job.get("packed"):
        ends = generator.choice(np.array(_LENGTHS.split(), int), begins.size).cumsum()
        begins.flat[ends[ends < begins.size]] = True
    begins[:, :: job.get("length", seq_len + 1)] = True
    tokens = generator.integers(job["model"]["vocab_size"], size=begins.shape, dtype=np.int32)
    places = np.arange(seq_len, dtype=np.int32)
    return {
        "tokens": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "segments": begins[:, :-1].cumsum(1, dtype=np.int32),
        "positions": places - np.maximum.accumulate(places * begins[:, :-1], axis=1),
        "loss_mask": ~begins[:, 1:],
    }
