"""English word lists for the grammar. `taxonomy` has the semantic classes of nouns."""


def split_entries(listing: str) -> frozenset[str]:
    """Return the whitespace-separated entries of `listing`. An underscore joins the words of one entry."""
    return frozenset(entry.replace("_", " ") for entry in listing.split())


NEGATIVE_ADVERBS = split_entries("not never non neither")
NEGATIVE_DETERMINERS = split_entries("no zero 0 none_of not_any not_a_single not_one")
NEGATIVE_PRONOUNS = split_entries("nobody noone no_one no-one")
NEGATIVE_PREPOSITIONS = split_entries("without w/o sans lacking lacks free_of devoid_of empty_of")
EXCLUSIONS = split_entries("""
    except except_for excluding exclude minus nor instead_of rather_than other_than apart_from aside_from
    anything_but everything_but
""")
DISJUNCTIONS = split_entries("or and/or / |")
FOREIGN_FUNCTION_WORDS = split_entries("""
    el la los las un una unos en con sobre del al y sin le les une des du et sur dans avec sans sous au aux de
    der das ein eine einem einer einen und auf mit im ohne dem il lo gli uno sul sulla nel nella di um uma na
    em com sem het een op met zonder och på med
""")

# Removed from the start of a query.
REQUESTS = split_entries("""
    show_me show find_me find search_for look_for get_me give_me i_want i_need i'm_looking_for looking_for
    i_am_looking_for i_would_like i'd_like can_you could_you to_see please do_i_have where_is where's
    where_are
""")
PICTURES = split_entries("photo photograph picture pic image shot snapshot")
THERE_IS = split_entries("there_is there_are there's there_was there_were")
FILLERS = THERE_IS | split_entries("""
    this_is these_are here_is please also both all either not_only do does did a_total_of positioned located
    situated shown pictured seen can_be_seen visible what_appears_to_be what_looks_like appears_to_be
    appear_to_be seems_to_be
""")

INDEFINITE = split_entries("a an some any each every")
DEFINITE = split_entries("the this these those the_same my our your his her its their")
OTHER = split_entries("another other the_other a_second the_second a_third the_third a_different one_more")
# More than one, with no number.
VAGUE_AMOUNTS = split_entries("""
    several many few a_few multiple various numerous lots_of a_lot_of plenty_of dozens_of hundreds_of group_of
    groups_of bunch_of bunches_of herd_of flock_of crowd_of crowds_of number_of row_of rows_of line_of pack_of
    set_of team_of collection_of variety_of assortment_of school_of family_of alot_of a_ton_of tons_of
    loads_of thousands_of swarm_of fleet_of
""")
PAIRS = split_entries("pair_of couple_of couple")
NUMBERS = {
    "one": 1, "single": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8,
    "nine": 9, "ten": 10, "eleven": 11, "twelve": 12, "dozen": 12, "thirteen": 13, "fourteen": 14,
    "fifteen": 15, "sixteen": 16, "seventeen": 17, "eighteen": 18, "nineteen": 19, "twenty": 20,
    "thirty": 30, "forty": 40, "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80, "ninety": 90,
    "hundred": 100, "thousand": 1000,
}  # fmt: skip
# After these, a number describes one object: "two story house".
MEASURES = split_entries("""
    story storey tier layer door wheel wheeled lane piece year year_old years_old month_old legged inch foot
    way star seater engine tone
""")

COPULAS = split_entries("is are was were be being been am")
RELATIVES = split_entries("that which who whom")
CONJUNCTIONS = split_entries("and & + plus as_well_as but")
# These start a clause that has the sentence's subject, or a new subject.
SUBORDINATORS = split_entries("while whilst as when then where")
SENTENCE_ENDS = split_entries(". ; : ! ?")
POSSESSIVE = "'s"
SUBJECT_PRONOUNS = split_entries("he she they we i")
PRONOUNS = SUBJECT_PRONOUNS | split_entries("it him her them itself himself herself themselves")
RECIPROCALS = split_entries("each_other one_another")

# Maps each wording to its canonical predicate.
SIDES = {
    f"{prefix}{side}{suffix} of": f"{side} of"
    for side in ("left", "right")
    for prefix in ("to the ", "on the ", "at the ", "just to the ", "to ", "on ", "")
    for suffix in ("", " side", " hand side")
} | {"higher than": "above", "lower than": "below"}
PREPOSITIONS = SIDES.keys() | split_entries("""
    aboard about above across after against along alongside amid amidst among amongst around at atop before
    behind below beneath beside besides between beyond by down during for from in inside into near nearby of
    off on onto opposite outside over past through throughout to toward towards under underneath up upon via
    with within like out round next_to close_to near_to adjacent_to opposite_to across_from away_from far_from
    far_away_from ahead_of in_front_of infront_of in_the_front_of at_the_front_of on_the_front_of in_back_of
    in_the_back_of at_the_back_of on_the_back_of on_top_of on_the_top_of at_the_top_of at_the_bottom_of
    on_the_bottom_of in_the_middle_of in_the_center_of in_the_centre_of at_the_center_of at_the_centre_of
    in_between on_the_side_of at_the_side_of by_the_side_of on_the_edge_of at_the_edge_of at_the_end_of
    in_the_corner_of at_the_foot_of at_the_base_of on_both_sides_of out_of inside_of outside_of off_of
    along_with together_with ontop ontop_of full_of parallel_to face_to_face_with side_by_side_with
""")
# "On the far side of" is one preposition, and "the front of a car" is a car.
REGIONS = split_entries("""
    side top bottom front back rear edge end corner middle center centre base foot tip surface inside outside
    interior exterior underside rim part section
""")
# "A slice of pizza" is one object, named "pizza".
PARTITIVES = REGIONS - {"foot"} | split_entries("""
    piece slice bit chunk pile heap stack mound patch cluster clump bundle portion serving half kind type sort
    variety array assortment selection display sheet scoop loaf thicket grove stretch expanse layer amount
    collection mix handful game
""")
PARTICLES = split_entries("up down out off away back around over")

# A graph cannot represent these, so only the caption has them.
ADVERBS = split_entries("""
    very really quite just too so almost together here there now still again only mostly partly right_now
    indoors outdoors nearby away ahead overhead upstairs downstairs somewhere side_by_side fast well sideways
    in_bloom off_leash near_by offshore abroad in_a_row in_line on_top on_the_side from_above from_below
    from_behind up_close in_black_and_white at_least at_most exactly more_than fewer_than less_than
    side_to_side face_to_face in_focus out_of_focus on_display at_home at_work in_flight in_midair in_mid_air
    in_the_dark on_fire can could will would should may might what how why if because than unless unlike ago
    or_so
""")
INTENSIFIED_BY_RIGHT = split_entries(
    "next_to beside behind above below by under in_front_of outside on_top_of"
)

# These take one object, so "on a sofa and a cat" starts a new clause.
SINGLE_TARGET_PREDICATES = split_entries(
    "on in at inside into onto atop aboard on_top_of riding rides ride driving drives"
)
# These take a mixed list: "with a bag and a dog".
LIST_PREDICATES = split_entries(
    "with between in_between has have having holding holds carrying carries containing of"
)


COLORS = split_entries("""
    red orange yellow green blue purple violet pink brown black white gray grey beige tan gold golden silver
    turquoise teal navy maroon magenta cyan crimson scarlet burgundy indigo lavender khaki blond blonde
""")
SHADES = split_entries("light dark bright pale deep neon pastel navy sky lime hot")
MATERIALS = split_entries("""
    wood metal steel iron brass bronze copper chrome aluminum aluminium plastic rubber glass stone brick
    concrete cement marble granite ceramic porcelain clay leather denim wool cotton silk velvet lace straw
    wicker bamboo cardboard paper dirt gravel
""")
QUALITIES = split_entries("""
    big small large little tiny huge giant enormous massive tall short long wide narrow thick thin fat skinny
    slim high low deep shallow heavy light dark bright pale dim round square oval rectangular triangular
    circular flat straight sharp steep old young new modern ancient antique vintage elderly older younger
    bigger smaller larger taller shorter adult teenage male female open shut empty full clean dirty wet dry
    hot cold warm cool fresh ripe raw rotten frozen broken fallen torn worn hidden lit burnt bent soft hard
    smooth rough clear calm wild tame busy quiet happy sad angry cute pretty beautiful handsome ugly funny
    nice fancy plain elegant cozy cosy messy tidy neat bare bald naked barefoot pregnant asleep awake alone
    alive dead sunny cloudy rainy snowy foggy misty stormy windy icy sandy rocky grassy muddy dusty rusty
    shiny furry fluffy fuzzy hairy curly wavy leafy woody smoky starry juicy spicy creamy chubby lazy sleepy
    hungry lonely lovely friendly woolly wooden woolen woollen metallic transparent overcast lush dense plaid
    floral tabby ginger tropical rural urban distant electric digital formal casual classic ornate rustic
    sturdy vast upside_down blank stainless_steel double_decker double-decker middle_aged polka_dot lone tired
    mini miniature public main outdoor indoor underwater vertical horizontal asian african indian chinese
    japanese american european italian mexican british french siamese gothic medieval blurry cheap expensive
    rich strong sweet vibrant vivid matte glossy sleek slender steamy scenic homemade handmade overgrown upper
    lower front rear left right top_left top_right dull sick nude mossy bushy hilly dusky hazy murky gloomy
    shady flowery fiery frosty slushy choppy bumpy curvy pointy spiky spotty stripy shaggy scruffy baggy silky
    lacy frilly sparkly greasy crispy crunchy crusty cheesy yummy tasty healthy sporty scary spooky creepy
    silly goofy grumpy cheeky tipsy sweaty soapy foamy bubbly puffy plump stout lanky muscular obese petite
    slight sparse barren arid serene tranquil idyllic majestic historic exotic domestic private military
    industrial commercial residential coastal alpine lunar solar natural artificial professional traditional
    colonial ceremonial fake real stray newborn sunlit moonlit candlelit backlit opaque translucent
    fluorescent ajar aglow vacant good bad first second third last next latest recent favorite favourite best
    shy stony double individual assorted different same mid upright curious extra wrinkly cluttered
""")
ADJECTIVES = COLORS | MATERIALS | QUALITIES

# At the end of a phrase these are its name: "a sliced orange", "a red light".
ALSO_NOUNS = MATERIALS | split_entries("""
    orange light square giant adult male female ginger lavender violet blonde tabby antique cold front rear
""")
ADJECTIVE_ENDINGS = ("ful", "ous", "less", "esque", "escent", "ible", "ical", "ative", "-like", "ish")
NOUNS_WITH_ADJECTIVE_ENDINGS = split_entries("dish radish polish handful spoonful couscous convertible bible")
# These form one attribute with the preceding word: "long haired", "snow covered".
COMPOUND_PARTICIPLES = split_entries("""
    haired eyed sleeved colored coloured shaped covered capped filled lined topped skinned legged wheeled
    tailed necked framed rimmed themed sized powered faced headed drawn lit
""")


# Names that would otherwise be split into an attribute, a verb or a preposition and a shorter name.
COMPOUNDS = split_entries("""
    hot_dog hot_tub hot_chocolate hot_sauce hot_air_balloon french_fries french_toast polar_bear
    golden_retriever german_shepherd bald_eagle orange_juice high_chair high_heel remote_control hard_hat
    wet_suit double_bass sweet_potato green_bean soft_drink light_bulb light_switch light_pole light_post
    light_fixture traffic_light street_light tail_light christmas_light fast_food full_moon flat_screen
    big_ben golden_gate_bridge new_york mobile_phone smart_phone electric_guitar living_room dining_room
    dining_table dining_chair waiting_room parking_lot parking_meter parking_space parking_garage parking_sign
    cutting_board chopping_board ironing_board diving_board washing_machine vending_machine sewing_machine
    frying_pan baking_sheet baking_tray rolling_pin mixing_bowl serving_tray watering_can swimming_pool
    shopping_cart shopping_bag shopping_mall sleeping_bag rocking_chair rocking_horse folding_chair
    steering_wheel fishing_rod fishing_boat fishing_net sailing_boat rowing_boat bowling_ball boxing_glove
    bathing_suit running_shoe hiking_boot hiking_trail reading_glasses walking_stick landing_gear skating_rink
    climbing_wall wrapping_paper drinking_fountain racing_car wine_glass paper_towel paper_plate glass_case
    trash_can garbage_can soda_can beer_can tin_can stop_sign bus_stop train_track ski_lift fire_truck
    pickup_truck pick_up_truck tank_top bow_tie t_shirt teddy_bear ice_cream merry_go_round no_parking_sign
    no_entry_sign no_smoking_sign do_not_enter_sign one_way_sign statue_of_liberty chest_of_drawers
    mac_and_cheese fish_and_chips body_of_water down_jacket zebra_crossing railroad_crossing railway_crossing
    pedestrian_crossing level_crossing surf_board skate_board dirt_bike cooking_pot cooking_oil drinking_glass
    playing_card playing_field reading_lamp cleaning_product bowling_alley swimming_trunks potted_plant
    stuffed_animal trick_or_treat rock_and_roll close_up cross_walk snow_board sports_ball dump_truck
    tow_truck play_area fire_hydrant black_bear brown_bear red_panda great_wall white_house cotton_candy
    paper_airplane rubber_duck northern_lights milky_way golden_hour long_exposure new_year hot_spring
    ping_pong martial_arts dining_area living_area seating_area sitting_room
""")

NOUNS_IN_ING = split_entries("""
    building ceiling painting drawing carving clothing railing awning siding fencing flooring bedding icing
    frosting topping dressing pudding dumpling stuffing evening morning wedding lightning lighting clearing
    opening writing lettering marking earring stocking legging duckling seedling sibling viking herring
    thanksgiving something anything everything beijing meeting gathering setting scaffolding string spring
    swing sling thing boeing king ring wing darling sapling gosling starling stingray housing molding netting
    plumbing tubing
""")
NOUNS_IN_ED = split_entries(
    "bed shed sled seed weed reed seaweed speed breed steed moped flatbed riverbed bobsled"
)
NOUNS_IN_LY = split_entries("""
    family butterfly dragonfly firefly fly lily jelly belly dolly holly bully rally gully alley italy sicily
    emily kelly molly sally billy assembly supply doily ally grizzly july lolly
""")

IRREGULAR_PLURALS = {
    "people": "person", "persons": "person", "children": "child", "feet": "foot", "teeth": "tooth",
    "geese": "goose", "mice": "mouse", "oxen": "ox", "cacti": "cactus", "knives": "knife", "wives": "wife",
    "leaves": "leaf", "loaves": "loaf", "shelves": "shelf", "wolves": "wolf", "calves": "calf",
    "halves": "half", "scarves": "scarf", "hooves": "hoof", "elves": "elf", "bookshelves": "bookshelf",
    "buses": "bus", "busses": "bus", "lenses": "lens", "cactuses": "cactus", "octopuses": "octopus",
    "walruses": "walrus", "canvases": "canvas", "irises": "iris", "tomatoes": "tomato", "potatoes": "potato",
    "mangoes": "mango", "volcanoes": "volcano", "heroes": "hero", "flamingoes": "flamingo",
    "buffaloes": "buffalo", "mosquitoes": "mosquito", "dominoes": "domino", "menus": "menu", "emus": "emu",
    "tutus": "tutu", "quiches": "quiche", "mustaches": "mustache", "moustaches": "moustache",
}  # fmt: skip
SINGULARS_IN_IE = split_entries("""
    tie pie necktie bowtie cookie brownie movie selfie hoodie beanie smoothie veggie zombie collie goalie
    magpie prairie
""")
# Plural in form, but one object.
ALWAYS_PLURAL = split_entries("""
    jeans pants trousers shorts leggings overalls pajamas pyjamas clothes glasses sunglasses eyeglasses
    goggles binoculars scissors pliers tongs headphones stairs bleachers woods fries french_fries
    reading_glasses chest_of_drawers fish_and_chips alps northern_lights swimming_trunks martial_arts
    electronics outdoors gymnastics andes rockies himalayas
""")
SINGULARS_IN_S = split_entries("""
    lens canvas christmas gas atlas tennis iris paris trellis chassis oasis pelvis ibis mantis chris thermos
    rhinoceros texas vegas news series species sports athens james thomas charles mercedes
""")
SINGULARS_IN_MEN = split_entries("ramen abdomen specimen omen yemen carmen")


# Before a noun these are attributes: "a cat and sleeping dog".
INTRANSITIVE = split_entries("""
    sit stand lie lay sleep nap rest smile laugh cry yawn run jog walk stroll jump leap hop swim dive surf ski
    skate skateboard snowboard dance sing kneel crouch squat lean float hang graze bark gallop trot crawl wait
    pose talk look stare gaze glow shine burn bloom fall flow grow melt perch soar hover relax sail travel
    wade hike camp shop work sparkle rise set go come stay live roam wander lounge peek speak splash arrive
    race crash bend pray compete forage gather huddle frolic extend
""")
# These need an object, so they are verbs even straight after an adjective: "a woman in red holding flowers".
TRANSITIVE = split_entries("""
    wear hold carry have ride pull push throw catch kick hit hug kiss feed pet chase use contain touch watch
    eat take make cover surround follow lead lift grab bite lick sniff overlook face tow drag give put
""")
VERBS = (
    INTRANSITIVE
    | TRANSITIVE
    | split_entries("""
    play drink read write fly drive cross cut climb cook bake paint draw wash brush clean open close swing
    serve pour pick point reach help teach show share blow build fix repair check examine prepare slice stir
    toss juggle pass enter leave exit approach board load park stop move turn roll slide spin balance block
    hide fill reflect light shade support attach connect tie say display sell buy smoke type text call
    photograph film enjoy admire chew herd guard greet shake wave fight cuddle snuggle tackle dribble bounce
    shoot row paddle steer fish hunt dig plant water mow rake shovel sweep fold knit sew get try do perform
    practice practise land fetch meet see smell taste sip stack wrap dress decorate stretch curl cling line
    tower circle pitch bat peel chop grill raise cast spray comb groom stroke cradle pack study want attempt
    learn start begin keep
""")
)
# After a thing and before a preposition these are nouns: "train stops near a field", "a dog park by a lake".
MOSTLY_NOUNS = split_entries("""
    park stop race light shade paint board plant water fish line tower circle bat pack dress tie face display
    film photograph text type call brush comb shovel rake paddle row grill slice roll slide swing show shop
    camp ski skate skateboard snowboard sail set work cover guard herd pet stack wrap block exit cook groom
    watch drink wave smoke spray support pitch land cast lift cross point lead pass rest stand curl lounge
    feed fall crash shake dance study cut wash fight hunt leave
""")
# These take "to" and the main verb: "trying to catch".
CATENATIVE_VERBS = split_entries(
    "try prepare wait get go want attempt learn start begin reach jump run lean bend"
)
# The subject of these is a person in preference to an animal: "a man on a horse wearing a hat".
PERSON_VERBS = split_entries("wear hold ride read talk use take write drive text type wave point smoke")
INANIMATE_VERBS = split_entries("hang grow overlook contain cover say show shine burn bloom display reflect")
# Each subject has its own object: "two men riding horses".
DISTRIBUTIVE_VERBS = split_entries("wear hold ride carry fly")
# The object of these is not the subject of the next phrase: "a man holding a cup on a beach".
HANDLING_VERBS = split_entries("""
    wear hold carry have eat drink ride fly throw catch kick hit swing read play use take pull push walk drive
    cut make do perform chase feed pet hug kiss watch dress cook pour serve toss juggle build lead chew
""")

IRREGULAR_FORMS = {
    "went": "go", "has": "have", "had": "have", "sat": "sit", "stood": "stand", "lying": "lie", "laid": "lay",
    "tying": "tie", "held": "hold", "wore": "wear", "worn": "wear", "rode": "ride", "ridden": "ride",
    "drove": "drive", "driven": "drive", "ate": "eat", "eaten": "eat", "threw": "throw", "thrown": "throw",
    "caught": "catch", "flew": "fly", "flown": "fly", "hung": "hang", "made": "make", "took": "take",
    "taken": "take", "drawn": "draw", "written": "write", "hidden": "hide", "fed": "feed", "led": "lead",
    "lit": "light", "built": "build", "bitten": "bite", "ran": "run", "swam": "swim", "slept": "sleep",
    "stuck": "stick", "seen": "see", "shown": "show", "bent": "bend", "fallen": "fall", "grown": "grow",
    "strewn": "strew", "kept": "keep", "cut": "cut",
}  # fmt: skip
# "A horse ridden by a man" is a man riding a horse. "Parked by" and "seated by" are locative, and stay.
ACTIVE_FORMS = {
    "ridden": "riding", "held": "holding", "worn": "wearing", "carried": "carrying", "pulled": "pulling",
    "pushed": "pushing", "chased": "chasing", "followed": "following", "driven": "driving",
    "eaten": "eating", "thrown": "throwing", "caught": "catching", "kicked": "kicking", "hugged": "hugging",
    "kissed": "kissing", "fed": "feeding", "petted": "petting", "watched": "watching", "towed": "towing",
    "led": "leading", "flown": "flying", "walked": "walking", "used": "using", "licked": "licking",
    "bitten": "biting", "touched": "touching", "lifted": "lifting", "dragged": "dragging", "hit": "hitting",
    "drawn": "pulling", "herded": "herding", "played": "playing",
}  # fmt: skip
# Multiword predicates.
IDIOMS = split_entries("""
    taking_a_picture_of taking_a_photo_of taking_pictures_of taking_photos_of takes_a_picture_of
    takes_a_photo_of taking_care_of shaking_hands_with holding_hands_with getting_ready_to ready_to about_to
""")
# Multiword intransitive verbs, which become attributes.
ACTIVITIES = split_entries("""
    holding_hands shaking_hands rock_climbing ice_climbing mountain_climbing ice_skating roller_skating
    figure_skating horseback_riding bike_riding mountain_biking scuba_diving sky_diving water_skiing
    snow_skiing jet_skiing cross_country_skiing kite_surfing wind_surfing snow_boarding skate_boarding
    paddle_boarding bungee_jumping ski_jumping ice_fishing fly_fishing bird_watching weight_lifting
    ballroom_dancing working_out
""")
# With no subject, these imply a person: "skiing", "playing guitar".
PERSON_ACTIVITIES = ACTIVITIES | split_entries("""
    skiing snowboarding skating skateboarding surfing sledding hiking walking running jogging swimming diving
    snorkeling climbing cycling biking riding kayaking canoeing rowing paddling fishing golfing bowling boxing
    wrestling dancing singing smiling laughing crying cheering clapping waving pointing posing praying hugging
    kissing talking texting typing reading writing studying working cooking baking grilling eating drinking
    playing wearing holding carrying throwing catching kicking hitting pushing pulling feeding petting using
    taking making cutting washing brushing cleaning gardening exercising stretching juggling sunbathing
    sitting standing kneeling jumping blowing opening watching doing having
""")
# These say nothing without an object, so they never become attributes.
LIGHT_VERBS = split_entries("look go get have do take make come see say use try enjoy give keep")
