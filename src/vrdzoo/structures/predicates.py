"""The benchmarks' predicates, in their official order, and which predicates are inverses."""

from itertools import product

VRD = tuple(
    "on,wear,has,next to,sleep next to,sit next to,stand next to,park next,walk next to,above,behind,"  # noqa: SIM905
    "stand behind,sit behind,park behind,in the front of,under,stand under,sit under,near,walk to,walk,"
    "walk past,in,below,beside,walk beside,over,hold,by,beneath,with,on the top of,on the left of,"
    "on the right of,sit on,ride,carry,look,stand on,use,at,attach to,cover,touch,watch,against,inside,"
    "adjacent to,across,contain,drive,drive on,taller than,eat,park on,lying on,pull,talk,lean on,fly,face,"
    "play with,sleep on,outside of,rest on,follow,hit,feed,kick,skate on".split(",")
)
VG150 = tuple(
    "above,across,against,along,and,at,attached to,behind,belonging to,between,carrying,covered in,covering,"  # noqa: SIM905
    "eating,flying in,for,from,growing on,hanging from,has,holding,in,in front of,laying on,looking at,"
    "lying on,made of,mounted on,near,of,on,on back of,over,painted on,parked on,part of,playing,riding,says,"
    "sitting on,standing on,to,under,using,walking in,walking on,watching,wearing,wears,with".split(",")
)
SPATIALSENSE = (
    *("above", "behind", "in", "in front of", "next to"),
    *("on", "to the left of", "to the right of", "under"),
)
SHAPES = ("darker than", "as bright as", "brighter than")
# Predicates for which a horizontal flip only swaps "left" and "right". Any other predicate may encode a
# horizontal direction in other words, such as "west of" or "links von".
SAFE_TO_FLIP = frozenset(VRD + VG150 + SPATIALSENSE + SHAPES)

# Each pair says the same about two objects, in the two directions.
_INVERSE_PAIRS = (
    *(
        (name, name)
        for name in ("next to", "near", "beside", "by", "adjacent to", "touch", "touching", "and")
    ),
    ("as bright as", "as bright as"),
    ("darker than", "brighter than"),
    *product(("above", "over"), ("below", "under", "beneath")),
    *product(("in front of", "in the front of"), ("behind",)),
    *product(
        ("on the left of", "to the left of", "left of"), ("on the right of", "to the right of", "right of")
    ),
    *product(("in", "inside"), ("contain", "contains")),
)
INVERSE_PREDICATES = frozenset(_INVERSE_PAIRS) | {(second, first) for first, second in _INVERSE_PAIRS}
