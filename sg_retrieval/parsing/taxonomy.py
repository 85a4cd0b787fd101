"""Semantic classes of nouns: hyponyms, synonyms, animacy, scenes, and names that denote no object."""

import re

from sg_retrieval.parsing.inflection import singularize
from sg_retrieval.parsing.lexicon import PICTURES, split_entries

# Most common first. An underscore joins the words of one name.
_HYPONYMS = {
    "person": """man woman boy girl child baby lady guy player rider skier surfer skateboarder snowboarder
        cyclist pedestrian spectator passenger worker teenager""",
    "child": "boy girl baby toddler",
    "adult": "man woman",
    "man": "guy gentleman businessman groom",
    "woman": "lady bride businesswoman",
    "baby": "toddler newborn",
    "athlete": "player runner skier surfer cyclist swimmer skateboarder snowboarder gymnast",
    "player": "tennis_player baseball_player soccer_player basketball_player batter catcher goalkeeper",
    "animal": """dog cat bird horse cow sheep elephant giraffe zebra bear fish deer goat pig monkey duck
        rabbit lion squirrel turtle""",
    "mammal": "dog cat horse cow sheep elephant giraffe zebra bear deer goat pig monkey rabbit lion tiger",
    "pet": "dog cat puppy kitten rabbit hamster parrot guinea_pig goldfish",
    "wildlife": "bird deer elephant giraffe zebra bear lion monkey fox squirrel antelope moose wolf seal",
    "livestock": "cow sheep horse goat pig chicken donkey",
    "dog": "puppy labrador golden_retriever german_shepherd terrier poodle bulldog husky pug beagle",
    "cat": "kitten tabby",
    "horse": "pony foal",
    "cow": "calf bull ox",
    "sheep": "lamb ram",
    "bear": "polar_bear brown_bear black_bear panda",
    "monkey": "ape chimpanzee gorilla baboon macaque",
    "bird": """duck seagull pigeon goose swan chicken parrot sparrow crow owl eagle hawk heron pelican penguin
        flamingo hummingbird peacock ostrich""",
    "fish": "goldfish shark koi salmon trout clownfish",
    "insect": "butterfly bee ant beetle fly dragonfly ladybug moth grasshopper wasp",
    "reptile": "lizard snake turtle crocodile alligator iguana",
    "vehicle": """car truck bus motorcycle bicycle van train boat airplane scooter taxi suv tractor tram
        ambulance helicopter""",
    "car": "taxi suv sedan minivan jeep police_car sports_car convertible limousine",
    "truck": "pickup_truck fire_truck semi_truck food_truck dump_truck tow_truck",
    "bus": "school_bus double-decker_bus minibus",
    "train": "locomotive tram subway_train freight_train",
    "motorcycle": "moped dirt_bike",
    "boat": "ship sailboat canoe kayak yacht ferry motorboat rowboat gondola barge",
    "aircraft": "airplane helicopter jet glider hot_air_balloon",
    "airplane": "jet airliner biplane seaplane",
    "furniture": """chair table sofa bed desk cabinet shelf bench dresser stool armchair bookcase wardrobe
        nightstand""",
    "seat": "chair bench sofa stool armchair",
    "chair": "armchair office_chair high_chair rocking_chair deck_chair",
    "table": "dining_table coffee_table desk picnic_table side_table",
    "appliance": """refrigerator oven stove microwave dishwasher toaster washing_machine blender coffee_maker
        kettle""",
    "electronics": "phone laptop television monitor keyboard camera tablet speaker remote_control printer",
    "computer": "laptop desktop_computer",
    "screen": "monitor television",
    "food": """pizza sandwich cake bread fruit vegetable salad meat pasta rice burger soup cheese egg donut
        hot_dog fries cookie sushi ice_cream""",
    "fruit": """apple banana orange strawberry grape lemon pear peach pineapple watermelon cherry blueberry
        lime mango kiwi melon raspberry plum""",
    "vegetable": """carrot broccoli tomato lettuce onion potato pepper cucumber corn cabbage bean pea mushroom
        spinach cauliflower pumpkin celery asparagus""",
    "berry": "strawberry blueberry raspberry blackberry",
    "meat": "steak sausage bacon ham beef pork meatball",
    "seafood": "shrimp fish crab lobster oyster mussel",
    "dessert": "cake ice_cream cookie pie donut cupcake pastry brownie pudding",
    "pastry": "croissant donut muffin tart pie",
    "bread": "toast bun baguette bagel",
    "drink": "coffee beer wine juice tea soda cocktail milk smoothie",
    "utensil": "fork knife spoon chopstick spatula ladle tongs whisk",
    "cutlery": "fork knife spoon",
    "dish": "plate bowl platter",
    "cup": "mug teacup",
    "container": "box bottle bowl jar basket bucket can bin crate",
    "clothing": "shirt pants jacket dress coat shorts jeans t-shirt sweater skirt suit hoodie vest uniform",
    "shirt": "t-shirt blouse polo_shirt jersey tank_top",
    "pants": "jeans leggings sweatpants",
    "jacket": "coat blazer raincoat parka",
    "hat": "cap beanie cowboy_hat sun_hat beret fedora",
    "shoe": "sneaker boot sandal high_heel slipper",
    "footwear": "shoe sneaker boot sandal high_heel slipper",
    "glasses": "sunglasses",
    "jewelry": "necklace ring bracelet earring pendant",
    "bag": "backpack handbag shopping_bag suitcase duffel_bag briefcase",
    "luggage": "suitcase backpack duffel_bag",
    "building": "house skyscraper tower church store barn castle temple cabin station lighthouse mosque",
    "house": "cottage cabin mansion farmhouse",
    "plant": "tree flower bush potted_plant cactus fern vine",
    "tree": "palm_tree pine_tree oak_tree christmas_tree willow birch",
    "flower": "rose tulip daisy sunflower lily orchid daffodil poppy",
    "toy": "teddy_bear doll ball toy_car stuffed_animal kite lego",
    "stuffed animal": "teddy_bear",
    "ball": "soccer_ball tennis_ball baseball basketball football volleyball golf_ball beach_ball",
    "instrument": "guitar piano drum violin trumpet saxophone flute cello accordion",
    "tool": "hammer screwdriver wrench drill saw pliers scissors shovel axe",
    "weapon": "gun sword rifle knife cannon spear",
    "sign": "street_sign stop_sign billboard",
    "light": "lamp street_light chandelier light_bulb lantern",
    "artwork": "painting sculpture statue mural drawing",
}

# The first name of a group is its key in `_HYPONYMS`.
_SYNONYM_GROUPS = """
    person human someone somebody; child kid; baby infant; teenager teen; mother mom mum; father dad;
    cyclist bicyclist; police_officer policeman cop; firefighter fireman; cat kitty; dog doggy; puppy pup;
    rabbit bunny; seagull gull; cow cattle; insect bug; ladybug ladybird; livestock farm_animal;
    wildlife wild_animal; car automobile; taxi cab; truck lorry; bicycle bike; motorcycle motorbike;
    airplane plane aeroplane; tram streetcar; fire_truck fire_engine; sailboat sailing_boat; tire tyre;
    stroller pram pushchair; sofa couch settee; television tv; refrigerator fridge; stove cooker;
    phone cell_phone cellphone mobile_phone smartphone; laptop laptop_computer; monitor computer_monitor;
    keyboard computer_keyboard; remote_control remote tv_remote; electronics device gadget; faucet tap;
    bathtub tub; sink washbasin; rug carpet; curtain drape; pillow cushion; cabinet cupboard;
    bookcase bookshelf; counter countertop; crib cot; potted_plant houseplant pot_plant; bush shrub;
    trash_can garbage_can rubbish_bin dustbin trash_bin; hair_dryer hair_drier hairdryer;
    cutlery silverware; donut doughnut; burger hamburger; fries french_fries; cookie biscuit; hot_dog hotdog;
    drink beverage; vegetable veggie; eggplant aubergine; zucchini courgette; clothing clothes garment;
    pants trousers; t-shirt tshirt t_shirt tee_shirt; sweater jumper pullover; sneaker trainer; tie necktie;
    glasses eyeglasses spectacles; handbag purse; backpack rucksack; luggage baggage; jewelry jewellery;
    wetsuit wet_suit; swimsuit bathing_suit; diaper nappy; mustache moustache; street road;
    sidewalk pavement; crosswalk zebra_crossing; traffic_light traffic_signal stoplight;
    street_light streetlight street_lamp; fire_hydrant hydrant; store shop; stairs staircase; sea ocean;
    forest woods; rock stone; racket racquet; tennis_racket tennis_racquet; frisbee flying_disc;
    teddy_bear teddy; stuffed_animal plush_toy soft_toy; instrument musical_instrument; artwork art;
    flashlight torch; elevator lift; picture photo photograph
"""
_SYNONYMS = {
    name: names
    for group in _SYNONYM_GROUPS.split(";")
    for names in [tuple(entry.replace("_", " ") for entry in group.split())]
    for name in names
}

_SCENES = split_entries("""
    beach coast shore seaside ocean sea lake river harbor harbour bay water waterfront desert forest woods
    jungle meadow field pasture farm countryside valley canyon savanna savannah plain swamp landscape mountain
    hill hillside slope park garden yard backyard playground zoo aquarium campsite vineyard city town village
    downtown suburb skyline cityscape street road highway alley intersection sidewalk parking_lot plaza market
    airport runway station stadium arena court rink gym resort cemetery campus room kitchen bathroom bedroom
    restroom hallway office classroom library museum restaurant cafe café pub supermarket mall hotel hospital
    school factory warehouse garage workshop studio theater theatre lobby alps andes rockies himalayas sky
    snow grass sand ground floor dirt ice rain fog mist sunlight sunshine traffic sunset sunrise dusk dawn
    night twilight storm winter summer autumn spring wedding party concert festival parade picnic ceremony
    graduation funeral game match race meeting
""")

_PEOPLE = split_entries("""
    person man woman boy girl child kid baby toddler infant teen teenager adult guy lady gentleman couple
    family crowd friend mother father mom mum dad parent son daughter brother sister grandma grandpa
    grandmother grandfather wife husband bride groom uncle aunt someone somebody player rider driver skier
    surfer skater skateboarder snowboarder cyclist biker motorcyclist runner swimmer hiker climber dancer
    singer musician artist chef cook waiter waitress worker farmer fisherman doctor nurse teacher student
    soldier officer policeman policewoman firefighter fireman pilot passenger pedestrian tourist spectator
    vendor customer batter catcher umpire referee goalie goalkeeper athlete jockey cowboy clown monk priest
    photographer businessman businesswoman barber baker guard audience team coach shepherd sailor human male
    female commuter shopper
""")
_ANIMALS = split_entries("""
    animal pet dog puppy cat kitten horse pony foal cow calf bull sheep lamb goat pig donkey camel elephant
    giraffe zebra bear polar_bear panda lion tiger leopard cheetah monkey gorilla deer moose fox wolf rabbit
    bunny squirrel rat hamster bird duck duckling goose swan chicken hen rooster pigeon seagull gull owl eagle
    hawk crow parrot penguin flamingo heron pelican sparrow fish dolphin whale shark seal otter turtle frog
    snake lizard butterfly bee spider beetle ladybug kangaroo koala llama alpaca cattle retriever labrador
    poodle terrier pug beagle husky bulldog
""")
_CLOTHES = split_entries("""
    shirt t-shirt tshirt t_shirt tee top tank_top blouse sweater jumper sweatshirt hoodie cardigan jacket coat
    raincoat vest suit tuxedo wetsuit wet_suit swimsuit bathing_suit bikini dress gown skirt pants trousers
    jeans shorts leggings overalls pajamas pyjamas uniform costume outfit clothes clothing gear robe apron
    jersey hat cap beanie helmet hood crown veil scarf tie bow_tie necktie belt glove mitten sock shoe boot
    sneaker sandal slipper heel glasses sunglasses eyeglasses goggles mask watch necklace bracelet earring
    backpack handbag purse headphones collar leash saddle harness diaper bib
""")
_BODY_PARTS = split_entries("""
    hair beard mustache moustache ponytail face head eye ear nose mouth tooth tongue neck shoulder arm hand
    finger wrist chest waist lap leg foot knee tail paw wing horn tusk mane fur beak stripe spot smile tattoo
""")
PATTERNS = split_entries("stripe spot dot logo print pattern button pocket collar hood number")
_INANIMATE_PREFIXES = ("hot ", "teddy ", "stuffed ", "toy ", "rubber ", "rocking ")
_HANDHELD = split_entries("umbrella bag phone cellphone camera racket racquet bat cane stick pole paddle")
# A detector cannot recognize kinship, so these map to the visible class.
VISIBLE_NAMES = {
    word: name
    for name, listing in {
        "woman": "mother mom mum mommy mummy wife aunt grandma grandmother granny girlfriend she",
        "man": "father dad daddy husband uncle grandpa grandfather boyfriend he",
        "person": "someone somebody anyone anybody everyone friend parent grandparent son daughter brother "
        "sister sibling cousin colleague me i we us they",
    }.items()
    for word in listing.split()
}
PERSON_GROUPS = split_entries("couple family crowd team audience group")

# The remaining lists hold names that get no box. Only the caption has them.
_TIMES = split_entries("""
    day daytime daylight night nighttime morning afternoon evening noon midnight sunset sunrise sundown dusk
    dawn twilight golden_hour spring summer autumn fall winter season time year month week weekend today
    yesterday january february march april june july august september october november december monday tuesday
    wednesday thursday friday saturday sunday christmas xmas easter halloween thanksgiving hanukkah diwali
    new_year eve birthday anniversary holiday vacation honeymoon trip weather rain storm thunderstorm blizzard
    fog mist haze wind sunshine sunlight moonlight
""")
TOPONYMS = split_entries("""
    africa america antarctica asia australia europe argentina austria belgium brazil canada chile china
    croatia cuba denmark egypt england finland france germany greece holland iceland india indonesia ireland
    israel italy japan kenya korea mexico morocco nepal netherlands new_zealand norway peru poland portugal
    russia scotland spain sweden switzerland thailand uk usa vietnam wales alaska arizona california colorado
    florida hawaii texas utah bali sicily tuscany amsterdam athens bangkok barcelona beijing berlin boston
    budapest cairo chicago dubai dublin edinburgh florence hong_kong istanbul kyoto las_vegas vegas lisbon
    london los_angeles madrid miami moscow mumbai new_york new_york_city nyc paris prague rio rome san_diego
    san_francisco seattle seoul shanghai singapore sydney tokyo toronto vancouver venice vienna washington
    yosemite yellowstone disneyland
""")
SPORTS = split_entries("""
    tennis soccer golf hockey rugby cricket badminton polo yoga karate judo ballet gymnastics chess ping_pong
    martial_arts sport sports trick
""")
# These name a sport after "playing", and a ball elsewhere.
BALL_GAMES = split_entries("baseball basketball football volleyball softball catch")
# These describe the photo itself.
STYLES = split_entries("""
    blurry blurred grainy grayscale greyscale monochrome sepia b&w b/w bw black_and_white overexposed
    underexposed aerial panoramic macro candid closeup close-up close_up bokeh long_exposure hdr cinematic
""")
# Before "of", these are the medium of the photo.
MEDIA = PICTURES | split_entries("painting drawing sketch illustration cartoon render rendering scan video")
# These add nothing to the preceding noun: "a kitchen scene".
GENERIC_HEADS = split_entries("scene view area setting environment portrait selfie closeup close-up")
_ABSTRACT = (
    SPORTS
    | STYLES
    | GENERIC_HEADS
    | split_entries("""
    wedding party concert festival parade picnic ceremony graduation funeral game match race meeting event
    show contest protest rally carnival prom safari journey adventure tour ride walk hike run swim nap break
    rest bite lesson practice work job business breakfast lunch dinner brunch trick_or_treat rock_and_roll fun
    joy love peace beauty freedom life nature photography scenery landscape architecture style mood vibe
    memory idea music history culture fashion travel color colour shape size texture detail contrast symmetry
    angle focus panorama screenshot silhouette background backdrop foreground distance air midair space place
    way world home side bottom middle center centre corner edge end front back rear left right row thing
    something anything everything nothing none stuff item object other use order help lot kind type part half
    shade dark outside inside indoor outdoor interior exterior horseback
""")
)
_ABSTRACT_SUFFIX = re.compile(r".{3,}(?:ness|ity|ism|[st]ion|ship|hood|[ae]nce|ment|ology|graphy)")
_CONCRETE_WITH_ABSTRACT_SUFFIX = split_entries("""
    harness vanity university station workstation television mansion carnation decoration lotion vegetation
    spaceship battleship airship warship ambulance entrance pavement monument apartment ornament equipment
    basement condiment parchment compartment advertisement
""")
_KNOWN_OBJECTS = _PEOPLE.union(
    _ANIMALS,
    _CLOTHES,
    _BODY_PARTS,
    _HANDHELD,
    _SCENES,
    _SYNONYMS,
    _HYPONYMS,
    *map(split_entries, _HYPONYMS.values()),
    split_entries("cloud leaf window roof door wheel sun moon star book"),
)


def get_synonyms(name: str) -> tuple[str, ...]:
    """Return the other names with the same meaning as `name`."""
    name = singularize(name)
    return tuple(synonym for synonym in _SYNONYMS.get(name, ()) if synonym != name)


def get_hyponyms(name: str) -> tuple[str, ...]:
    """Return the common subtypes of `name`, most common first. The result is not transitively closed."""
    name = singularize(name)
    listing = _HYPONYMS.get(_SYNONYMS.get(name, (name,))[0], "")
    return tuple(entry.replace("_", " ") for entry in listing.split())


def list_subtypes() -> tuple[str, ...]:
    """Return every name that is a hyponym of another, in sorted order."""
    return tuple(sorted(frozenset().union(*map(split_entries, _HYPONYMS.values()))))


def is_scene_word(name: str) -> bool:
    """Return whether `name` or its head noun describes a whole photo or its background more than one box."""
    return _is_in_class(name, _SCENES)


def is_known_object(name: str) -> bool:
    return singularize(name) in _KNOWN_OBJECTS


def is_person(name: str) -> bool:
    return _is_in_class(name, _PEOPLE) or name in VISIBLE_NAMES


def is_animate(name: str) -> bool:
    is_animal = _is_in_class(name, _ANIMALS) and not singularize(name).startswith(_INANIMATE_PREFIXES)
    return is_animal or is_person(name)


def is_clothing(name: str) -> bool:
    return _is_in_class(name, _CLOTHES)


def is_body_part(name: str) -> bool:
    return _is_in_class(name, _BODY_PARTS)


def is_worn_or_body_part(name: str) -> bool:
    return is_clothing(name) or is_body_part(name)


def is_handheld(name: str) -> bool:
    return _is_in_class(name, _HANDHELD)


def share_class(first: str, second: str) -> bool:
    """Return whether the names are of one class, such as furniture, animals or scenes."""
    return bool(_find_classes(first) & _find_classes(second))


def _find_classes(name: str) -> set[str]:
    name = _SYNONYMS.get(name, (name,))[0]
    classes = {"person": _PEOPLE, "animal": _ANIMALS, "clothing": _CLOTHES, "scene": _SCENES}
    return {
        name,
        *(hypernym for hypernym, members in classes.items() if _is_in_class(name, members)),
        *(hypernym for hypernym, listing in _HYPONYMS.items() if _is_in_class(name, split_entries(listing))),
    }


def is_year(word: str) -> bool:
    return re.fullmatch(r"(?:18|19|20)\d\ds?(?:[-/]\d+)*", word) is not None


def is_time_or_toponym(name: str) -> bool:
    return is_year(name) or any(form in _TIMES or form in TOPONYMS for form in (name, singularize(name)))


def is_abstract(name: str) -> bool:
    """Return whether `name` denotes a time, place, event, style or concept, which no box can contain."""
    head = singularize(name).rpartition(" ")[2]
    if is_time_or_toponym(name) or name in _ABSTRACT:
        return True
    if is_known_object(name) and not is_scene_word(name):
        return False
    is_concrete = head in _CONCRETE_WITH_ABSTRACT_SUFFIX or head in _KNOWN_OBJECTS
    has_abstract_suffix = not is_concrete and _ABSTRACT_SUFFIX.fullmatch(head) is not None
    return head in _ABSTRACT or is_time_or_toponym(head) or has_abstract_suffix


def _is_in_class(name: str, members: frozenset[str]) -> bool:
    """A compound belongs to the class of its head noun: a "tennis player" is a player."""
    name = singularize(name)
    return name in members or name.rpartition(" ")[2] in members
