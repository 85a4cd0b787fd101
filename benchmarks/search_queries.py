"""Model-written queries for large indexes. Candidate selection was tuned on the first set only."""

# fmt: off
DEVELOPMENT_QUERIES = {
    "objects": (
        "a dog and a sofa", "a person and a bus", "a giraffe", "a cat and a laptop", "a cup and a pizza",
        "a horse or a cow", "a chair", "a car and a bicycle", "a zebra and a tree",
        "a person and a skateboard", "an elephant", "a bed and a lamp", "a fork and a cake",
        "a boat or an airplane", "a bench", "a truck and a motorcycle",
    ),
    "direction": (
        "a person to the left of a car", "a cup to the right of a laptop", "a clock above a person",
        "a dog below a person", "a chair to the left of a table", "a kite above a person",
        "a bus to the right of a car", "a cat above a dog", "a person to the right of a horse",
        "a bottle to the left of a bowl", "a sign above a car", "a bench below a tree",
        "a lamp to the right of a bed", "an umbrella above a person", "a bicycle to the left of a person",
        "a bird above a boat",
    ),
    "position": (
        "a person on the left", "a dog on the right", "a car at the bottom", "a clock at the top",
        "a chair in the center", "a bus on the left", "a cup on the right", "a horse in the background",
        "a person on the right", "a cat on the left", "a boat at the bottom", "a bird at the top",
        "a vase in the center", "a truck on the right", "a bottle on the left", "a cow in the foreground",
    ),
    "count": (
        "two dogs", "three people", "exactly one car", "four chairs", "two giraffes", "exactly two people",
        "three cups", "at least five cars", "two cats", "three elephants", "exactly one person",
        "four bottles", "two zebras", "exactly two cars", "three boats", "at least five people",
    ),
    "negation": (
        "a table without a chair", "a bus and no people", "a man without a helmet", "a laptop but no cup",
        "a car and no person", "a horse without a person", "a bus that is not red", "a sofa and no cat",
        "a bed without a pillow", "a train and no people", "a woman without an umbrella",
        "a keyboard but no mouse", "a boat and no person", "a motorcycle without a person",
        "a car that is not white", "a plate and no fork",
    ),
    "color": (
        "a red bus", "a black dog", "a person and a yellow car", "a white cup and a black laptop",
        "a green chair", "a brown horse", "a blue shirt", "an orange cat", "a yellow bus", "a white cat",
        "a person and a red umbrella", "a blue car and a white truck", "a red chair", "a black cow",
        "a green shirt", "a brown dog",
    ),
    "relationship": (
        "a man riding a horse", "a cat on a sofa", "a person holding a cup", "a pizza on a table",
        "a man wearing a helmet", "a car behind a bus", "a dog next to a person",
        "a person sitting on a chair", "a man riding a motorcycle", "a dog on a bed",
        "a woman holding an umbrella", "a cake on a plate", "a man wearing a tie", "a tree behind a giraffe",
        "a bottle next to a cup", "a person sitting on a bench",
    ),
    "unknown name": (
        "a steeple", "a sconce above a table", "a poncho", "a person and a wheelbarrow", "a skillet",
        "a gazebo", "a casserole", "a trolley on the left", "a turret", "a chandelier above a table",
        "a kimono", "a person and a surrey", "a colander", "a pergola", "a frittata",
        "a catamaran on the right",
    ),
    "sentence": (
        "a smiling man playing tennis on a sunny day", "a wooden table with food at a party",
        "people walking in the rain", "a sleeping cat", "an old train at a station at night",
        "a dog running on the beach", "a cozy living room", "a skier jumping high in the air",
        "a happy child flying a kite in a park", "a messy desk with a computer in an office",
        "people waiting at an airport", "a grazing zebra", "a rusty truck on a dirt road at dusk",
        "a surfer riding a big wave", "a small clean bathroom", "a baseball player swinging hard at a game",
    ),
}
HELD_OUT_QUERIES = {
    "objects": (
        "a sheep and a fence", "a person and a surfboard", "a train", "a sink and a mirror",
        "a bowl and a banana", "a bear or a bird", "a television", "a bus and a truck",
    ),
    "direction": (
        "a person to the left of an elephant", "a cup to the left of a plate", "a window above a sofa",
        "a car below a traffic light", "a tree to the right of a building", "a lamp above a table",
        "a dog to the right of a person", "a picture above a bed",
    ),
    "position": (
        "a man on the left", "a chair on the right", "a train at the bottom", "an airplane at the top",
        "a cake in the center", "an umbrella on the right", "a lamp on the left", "a tree in the background",
    ),
    "count": (
        "two horses", "three cows", "exactly one dog", "four cars", "two laptops", "exactly three people",
        "three umbrellas", "at least four sheep",
    ),
    "negation": (
        "a sofa without a pillow", "a bench and no people", "a person without a hat",
        "a laptop but no keyboard", "a bicycle and no person", "a street without a car",
        "a train that is not yellow", "a pizza and no plate",
    ),
    "color": (
        "a blue bus", "a black cat", "a person and a white car", "a red shirt and a blue hat",
        "a white chair", "a brown bear", "a yellow flower", "a green train",
    ),
    "relationship": (
        "a person riding a bicycle", "a cat on a bed", "a man holding a racket", "a laptop on a desk",
        "a woman wearing a dress", "a building behind a bus", "a chair next to a table",
        "a person standing on a skateboard",
    ),
    "unknown name": (
        "a minaret", "a pennant above a person", "a cardigan", "a person and a rickshaw", "a ladle",
        "a veranda", "a quiche", "a tugboat on the left",
    ),
    "sentence": (
        "a little girl eating cake at a birthday party", "a crowded market with colorful fruit",
        "cows resting in a green field", "a yawning dog", "a plane taking off on a cloudy day",
        "a skater doing a trick on a ramp", "a modern bright kitchen",
        "a tennis player serving on a clay court",
    ),
}
# fmt: on
