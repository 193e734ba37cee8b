"""`Dataset.to_datasets` for Sentence Transformers, which tokenises each column by itself."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import chain, cycle, islice
from typing import Any

from tokloom.core.errors import UserError
from tokloom.dataset.columns import USE_LOADER, Columns, Generated, image_files, token_ends
from tokloom.dataset.examples import Examples
from tokloom.dataset.rows import WholeRecords
from tokloom.store.record import Kind


def contrastive(dataset: Examples, datasets: Any) -> Generated:
    """Texts have their prefixes, and end where text_max_len cut them.

    Every row needs as many negatives as any has. So its own are repeated or, if it has none, it gets other
    rows' positives, which a step would make its negatives anyway.
    """
    examples, counts = WholeRecords(dataset), list[set[int]]()
    for images in {tuple(examples.sizes(at)[:, 1].tolist()) for at in range(len(examples))}:
        counts += [set() for _ in images[len(counts) :]]
        for seen, count in zip(counts, images, strict=False):
            seen.add(count)
    roles, features = dataset.stores.objective.roles(Kind.CONTRASTIVE, len(counts)), {}
    for role, seen in zip(roles, counts, strict=True):
        if seen not in ({0}, {1}):
            raise UserError(f"to_datasets: {role} is not always a text, or always one image; {USE_LOADER}")
        features[role] = datasets.Image() if seen == {1} else datasets.Value("large_string")
    values = lru_cache(maxsize=2)(lambda record: _values(dataset, record))

    def of(index: int) -> list[Any]:
        own = values(int(examples.records[index]))
        return [own[member] for member in examples.members(index)]

    def borrowed(index: int) -> Any:
        own = set(dataset.sequence_sizes.entry(examples.records[index])[:, 2].tolist())
        for other in chain(range(index + 1, len(examples)), range(index)):
            hashes = examples.sizes(other)[:2, 2].tolist()
            if own.isdisjoint(hashes):
                return of(other)[1]
        raise UserError(
            f"to_datasets: {examples[index].origin} has no negative, and others have; {USE_LOADER}"
        )

    def rows() -> Iterator[Columns]:
        for index in range(len(examples)):
            anchor, positive, *negatives = of(index)
            if len(roles) > 2 and not negatives:
                negatives = [borrowed(index)]
            row = [anchor, positive, *islice(cycle(negatives), len(roles) - 2)]
            if [isinstance(value, dict) for value in row] != [seen == {1} for seen in counts]:
                raise UserError(f"to_datasets: negatives are both texts and images; {USE_LOADER}")
            yield dict(zip(roles, row, strict=True))

    return features, rows


def _values(dataset: Examples, record: int) -> list[Any]:
    """Each of a record's sequences as a text or an image."""
    stores, (shard, at) = dataset.stores, dataset.stores.tokens.locate(record)
    images, prefixes = (
        iter(image_files(dataset, dataset.media_entries.entry(record).tolist())),
        stores.options(record).prefixes,
    )
    cuts, values = stores.sequences(shard)[0].entry(at)[:, 3].tolist(), list[Any]()
    for number, (sequence, cut) in enumerate(zip(stores.content(record), cuts, strict=True)):
        if sequence.media and sequence.text:
            role, origin = dataset.roles(record)[number], stores.origin(record)
            raise UserError(f"to_datasets: the {role} of {origin} is an image and a text; {USE_LOADER}")
        text = prefixes[number > 0] + sequence.text
        if cut:
            text = text[: token_ends(dataset, text)[-1 - cut]]
        values.append(next(images) if sequence.media else text)
    return values


def labelled_texts(dataset: Examples, datasets: Any, label: Any) -> Generated:
    """`label` is the feature of that column."""
    stores, examples = dataset.stores, WholeRecords(dataset)

    def texts(record: int) -> list[str]:
        options = stores.options(record)
        sequences = options.as_trained(stores.content(record), stores.tokenizer)
        if sequences[0].turns:
            raise UserError(f"to_datasets: {stores.origin(record)} is a conversation; leave texts= out")
        whole = [
            prefix + sequence.text for prefix, sequence in zip(options.prefixes, sequences, strict=False)
        ]
        if not dataset.sequence(record, 0).cut:
            return whole
        kept = cutting().encode(*whole)
        ends = {number: stop for number, (_, stop) in zip(kept.sequence_ids, kept.offsets, strict=True)}
        return [text[: ends[number]] for number, text in enumerate(whole)]

    @cache
    def cutting() -> Any:
        reference = stores.new_reference()
        reference.enable_truncation(stores.tokens.meta.text_max_len)
        return reference

    roles = stores.objective.roles(Kind.CLASSIFIED, len(texts(int(examples.records[0]))))

    def rows() -> Iterator[Columns]:
        for record in examples.records.tolist():
            if len(own := texts(record)) != len(roles):
                raise UserError(
                    f"to_datasets: {stores.origin(record)} mixes single texts and pairs; {USE_LOADER}"
                )
            yield dict(zip(roles, own, strict=True)) | {"label": stores.kept(record)["label"]}

    return dict.fromkeys(roles, datasets.Value("large_string")) | {"label": label}, rows
