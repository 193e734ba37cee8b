"""The model families, by the name that `Encoding.layout` stores."""

from tokloom.media.image.families import chameleon, llava, plain, qwen, smolvlm

FAMILIES = {
    "qwen": qwen.FAMILY,
    "smolvlm": smolvlm.FAMILY,
    "llava": llava.FAMILY,
    "plain": plain.FAMILY,
    "codes": chameleon.FAMILY,
}
Geometry = qwen.Patches | smolvlm.Tiles | plain.Crop

PROCESSORS = {name: config for family in FAMILIES.values() for name, config in family.processors.items()}
MODELS = {kind: (name, model) for name, family in FAMILIES.items() for kind, model in family.models.items()}
