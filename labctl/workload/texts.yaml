# Requests with answers, written for this project by a language model. `--text natural` makes prompts of them, and
# `labctl quality` scores the answers by default. The kinds of text alternate, so that a small sample has all of them.
- prompt: Why does bread rise?
  output: |-
    Bread rises because yeast feeds on the sugars in the dough and releases carbon dioxide. When you knead flour with water, two of its proteins join to form gluten, a stretchy network that traps the gas in thousands of small bubbles. As the bubbles grow, the dough expands.

    Temperature controls the pace. In a warm kitchen the dough may double in an hour, while in the fridge it takes all night and develops more flavour. Salt slows the yeast down, which is why a dough without it rises quickly and then collapses.

    In the oven, the gas expands one last time and some of the water turns to steam. The heat then kills the yeast and sets the starch, so the loaf keeps its shape. If your bread is dense, the usual causes are old yeast, too little kneading, or not enough time.
- prompt: Write a binary search in Python.
  output: |-
    ```python
    def binary_search(items, target):
        """Return the index of target in a sorted list, or None."""
        low, high = 0, len(items) - 1
        while low <= high:
            middle = (low + high) // 2
            if items[middle] == target:
                return middle
            if items[middle] < target:
                low = middle + 1
            else:
                high = middle - 1
        return None
    ```

    Each step compares the target with the middle element and discards the half that cannot contain it. A list of a million items therefore needs at most twenty comparisons. The list must already be sorted, or the result is meaningless. In real code, consider the `bisect` module from the standard library, which also tells you where a missing value should be inserted.
- prompt: A jacket costs 80 euros. It is reduced by 25%, then by another 10%. What is the price?
  output: |-
    Apply the two discounts one after the other.

    1. The first discount is 25% of 80, which is 20 euros. The price falls to 80 - 20 = 60 euros.
    2. The second discount applies to the new price. 10% of 60 is 6 euros, so the price falls to 60 - 6 = 54 euros.

    The jacket now costs **54 euros**.

    Note that the total discount is not 35%. You pay 0.75 * 0.90 = 0.675 of the original price, so you save 32.5%. The order of the discounts makes no difference: taking 10% off first gives 72 euros, and taking 25% off that gives 54 euros again. A single discount of 35% would have been slightly better, at 52 euros.
- prompt: Write an email that moves a meeting to Thursday.
  output: |-
    Subject: Moving our planning meeting to Thursday

    Dear Priya,

    I am sorry to ask at short notice, but could we move tomorrow's planning meeting to Thursday? The supplier has not yet sent the revised prices, and I would rather discuss the budget once we have the real figures in front of us.

    I am free between 10:00 and 12:00, or at any time after 15:00. If neither suits you, please suggest another time and I will do my best to make it work. The agenda stays the same, and I will send you the updated spreadsheet on Wednesday evening so that you have time to read it.

    Thank you for your understanding, and let me know if there is anything you would like to add.

    Kind regards,
    Tomas
- prompt: ¿Cómo puedo dormir mejor?
  output: |-
    Lo más importante es mantener un horario regular: acuéstate y levántate a la misma hora todos los días, incluso los fines de semana. Por la mañana, intenta pasar un rato al aire libre, porque la luz natural ayuda a ajustar el reloj del cuerpo.

    Evita el café después de comer y no cenes demasiado tarde. Una hora antes de dormir, baja las luces, deja el teléfono en otra habitación y haz algo tranquilo, como leer un libro. El dormitorio debe estar oscuro, fresco y en silencio.

    Si no consigues dormirte en veinte minutos, levántate y vuelve a la cama cuando tengas sueño. Si el problema dura varias semanas, consulta a tu médico.
- prompt: Begin a story about a lighthouse.
  output: |-
    On the night the lamp went out, Marit was alone on the island. Her father had taken the boat to the mainland that morning, promising to be back before dark, and the wind had been rising ever since.

    She climbed the hundred and twelve steps with a torch between her teeth. At the top, the great lens stood still and cold, and rain ran down the windows in sheets. Somewhere beyond the rocks, a horn sounded twice.

    "Think," she said aloud. "What would he check first?"

    The fuse box was behind a panel that had been painted shut years ago. She worked at it with a kitchen knife until it gave way. Inside, where the spare fuses should have been, someone had left a folded letter with her name on it.
- prompt: Give me a JSON record for an online order with two items.
  output: |-
    ```json
    {
      "order_id": "A-20418",
      "status": "shipped",
      "customer": {
        "name": "Lena Okafor",
        "email": "lena@example.com"
      },
      "items": [
        {"sku": "MUG-01", "name": "Ceramic mug", "quantity": 2, "unit_price": 9.5},
        {"sku": "TEA-14", "name": "Green tea", "quantity": 1, "unit_price": 6.0}
      ],
      "currency": "EUR",
      "total": 25.0,
      "paid": true
    }
    ```

    The total is the sum of each quantity times its unit price. In a real system, store amounts as whole cents to avoid rounding errors.
- prompt: How did the printing press change Europe?
  output: |-
    Before the middle of the fifteenth century, every book in Europe was copied by hand, and a single volume could take months. Gutenberg's press, with its movable metal type, allowed one workshop to produce hundreds of identical copies in the same time. Prices fell, and within fifty years there were printers in more than two hundred towns.

    The effects reached far beyond the book trade. Pamphlets carried the arguments of the Reformation faster than the authorities could answer them. Scholars in different countries could refer to the same page of the same edition, which made it easier to find and correct errors. Printers also chose which dialects to publish in, and so helped to fix the spelling and grammar of national languages.

    The change was gradual, however. Most people remained unable to read for centuries afterwards.
- prompt: Write SQL for the five customers who spent the most last year.
  output: |-
    ```sql
    SELECT c.id, c.name, SUM(o.total) AS spent
    FROM customers AS c
    JOIN orders AS o ON o.customer_id = c.id
    WHERE o.created_at >= DATE_TRUNC('year', CURRENT_DATE) - INTERVAL '1 year'
      AND o.created_at < DATE_TRUNC('year', CURRENT_DATE)
      AND o.status <> 'cancelled'
    GROUP BY c.id, c.name
    ORDER BY spent DESC
    LIMIT 5;
    ```

    The query joins each customer to their orders, keeps those from the previous calendar year, and adds up the totals. Comparing the date with a range lets the database use an index on that column. This is PostgreSQL syntax, so other databases may need different date functions.
- prompt: My parcel has not arrived and I am annoyed.
  output: |-
    I'm sorry that your parcel hasn't arrived. That is frustrating, especially if you were waiting at home for it. Let's find out where it is.

    First, could you send me your order number? You will find it at the top of the confirmation email. With it, I can check the tracking history and contact the carrier for you. In the meantime, it is worth asking your neighbours and looking for a card in your letterbox, as drivers sometimes leave parcels at a nearby collection point.

    If the carrier cannot locate it within two working days, you can choose between a replacement and a full refund, including the delivery charge. You won't need to fill in any forms, and I will keep you informed by email at each step.
- prompt: What is the difference between a virus and a bacterium?
  output: |-
    A bacterium is a living cell. It takes in food, produces energy and reproduces by dividing in two. Most bacteria are harmless, and many, such as those in your gut, are useful.

    A virus is much smaller and is not a cell at all. It consists of genetic material inside a protein coat, and it can multiply only by entering a host cell and using that cell's machinery.

    The difference matters for treatment. Antibiotics attack structures that bacteria have, such as the cell wall, so they do nothing against viral infections like colds and flu. Taking them when they are not needed encourages resistant strains to spread. Vaccines can protect against both kinds of infection, because they train the immune system to recognise the invader before it causes illness.
- prompt: Solve x^2 - 5x + 6 = 0.
  output: |-
    We look for two numbers whose product is 6 and whose sum is -5. These are -2 and -3, so the equation factors as

    (x - 2)(x - 3) = 0.

    A product is zero only if one of its factors is zero, which gives x = 2 or x = 3.

    We can confirm this with the quadratic formula. Here a = 1, b = -5 and c = 6, so the discriminant is b^2 - 4ac = 25 - 24 = 1. Then x = (5 + 1) / 2 = 3 or x = (5 - 1) / 2 = 2.

    Finally, substitute both values: 4 - 10 + 6 = 0 and 9 - 15 + 6 = 0. The solutions are **x = 2** and **x = 3**.
- prompt: Wie funktioniert eine Wärmepumpe?
  output: |-
    Eine Wärmepumpe arbeitet wie ein Kühlschrank, nur in umgekehrter Richtung. Sie entzieht der Luft, dem Boden oder dem Grundwasser Wärme und gibt sie an das Haus ab.

    Dazu fließt ein Kältemittel in einem geschlossenen Kreislauf. Es verdampft schon bei niedrigen Temperaturen und nimmt dabei Energie auf. Ein Kompressor verdichtet das Gas, wodurch es heiß wird. Im Haus gibt es seine Wärme an das Heizwasser ab und wird wieder flüssig. Danach sinkt der Druck, und der Vorgang beginnt von vorn.

    Aus einer Kilowattstunde Strom entstehen so etwa drei bis vier Kilowattstunden Wärme. Am besten funktioniert das in gut gedämmten Häusern mit großen Heizflächen.
- prompt: Write a debounce function in JavaScript.
  output: |-
    ```javascript
    function debounce(callback, delay) {
      let timer = null;
      return function (...args) {
        clearTimeout(timer);
        timer = setTimeout(() => callback.apply(this, args), delay);
      };
    }

    const input = document.querySelector("#search");
    input.addEventListener("input", debounce((event) => {
      console.log("Searching for", event.target.value);
    }, 300));
    ```

    Every call cancels the previous timer and starts a new one, so the callback runs only after the calls have stopped for the given delay. This is useful for a search box, where you want to send one request when the user pauses instead of one for every key. If you need regular updates while the events continue, use throttling instead.
- prompt: Give me a simple recipe for lentil soup.
  output: |-
    **Ingredients** (serves 4)

    - 250 g red lentils, rinsed
    - 1 onion and 2 carrots, chopped
    - 2 cloves of garlic
    - 1 teaspoon ground cumin
    - 1.2 litres vegetable stock
    - olive oil, salt, pepper and half a lemon

    **Method**

    1. Heat the oil in a large pan and cook the onion and carrots for five minutes, until soft.
    2. Add the garlic and cumin, and stir for one minute.
    3. Add the lentils and stock. Bring to the boil, then simmer for twenty minutes.
    4. Blend until smooth, season to taste, and finish with lemon juice.

    The soup keeps for three days in the fridge. It thickens as it cools, so add a little water when you reheat it.
- prompt: Should I rent or buy a home?
  output: |-
    It depends mostly on how long you plan to stay. Buying has large one-off costs, including taxes, legal fees and the agent's commission when you sell. If you move again within five years, these can easily outweigh any gain in value.

    To compare fairly, look at the money that you never get back. For a tenant, that is the rent. For an owner, it is mortgage interest, maintenance, insurance, property tax and the return that the deposit could have earned elsewhere.

    There are also personal factors. Owning gives you stability and the freedom to renovate, while renting makes it easy to follow a new job. Before you buy, make sure that you could still afford the payments if interest rates rose, and keep several months of expenses in reserve.
- prompt: My Kubernetes pod is in CrashLoopBackOff. What now?
  output: |-
    That status means the container starts, exits, and is restarted with a growing delay. Begin with the logs of the previous attempt:

    ```bash
    kubectl logs my-pod --previous
    kubectl describe pod my-pod
    ```

    In the description, look at the last state and its exit code. Code 137 with the reason `OOMKilled` means that the container exceeded its memory limit. Code 1 usually points to an error in the application, such as a missing environment variable or a database that it cannot reach. Code 0 means that the process finished normally, in which case you probably want a Job instead of a Deployment.

    Also check the events for failed liveness probes. If the application is slow to start, add a startup probe so that it is not killed too early.
- prompt: Write a short poem about autumn.
  output: |-
    The mornings come in slow and grey,
    with mist along the lane,
    and all the gold of yesterday
    lies flattened by the rain.

    The swallows left without a word,
    the orchard ladders lean,
    and in the hedge a single bird
    remembers what was green.

    We bring the final apples in,
    we stack the wood up high,
    and watch the chimney smoke grow thin
    against a paler sky.

    There is no sorrow in the year
    for laying down its load;
    the seeds of spring are sleeping here,
    beside the muddy road.

    So shut the gate and light the lamp,
    and let the kettle sing.
    The nights are long, the fields are damp,
    but they are keeping spring.
- prompt: "Summarise: the council voted 7-2 to close Mill Street to cars from June, for a six-month trial. Shops fear losing trade."
  output: |-
    The council has approved a six-month trial that will close Mill Street to cars, starting in June. The decision passed by seven votes to two, but local shops are worried that they will lose customers.

    Key points:

    - **Decision:** Mill Street will be closed to cars.
    - **Vote:** seven in favour and two against.
    - **Timing:** the trial begins in June and lasts six months.
    - **Concern:** shop owners fear a drop in trade.

    The text does not say whether buses, bicycles or delivery vans will still be allowed, or how the council will judge whether the trial has succeeded. If you can share the full report, I can add those details to the summary.
- prompt: Que visiter à Lyon en un week-end ?
  output: |-
    Le samedi matin, commencez par le Vieux Lyon, avec ses ruelles pavées et ses traboules, ces passages qui relient les rues à travers les immeubles. Prenez ensuite le funiculaire jusqu'à la basilique de Fourvière, d'où la vue sur la ville est magnifique. Le théâtre romain se trouve à quelques minutes à pied. Le soir, dînez dans un bouchon pour goûter la cuisine locale.

    Le dimanche, promenez-vous sur le marché de la Croix-Rousse, l'ancien quartier des ouvriers de la soie, puis descendez vers la place des Terreaux. S'il fait beau, terminez la journée au parc de la Tête d'Or. Pensez à réserver le restaurant, car les bonnes adresses sont vite complètes.
- prompt: Why are there seasons?
  output: |-
    The seasons are caused by the tilt of the Earth's axis, which leans about 23.5 degrees and keeps pointing in the same direction as the planet travels around the Sun. For half of the year the northern hemisphere is tilted towards the Sun, and for the other half it is tilted away.

    When your hemisphere leans towards the Sun, two things happen. The days are longer, and sunlight strikes the ground at a steeper angle, so its energy is concentrated on a smaller area. Both effects make it warmer.

    Many people assume that summer comes when we are closest to the Sun, but the Earth is actually nearest in early January. That explanation also fails to account for the fact that it is summer in Australia while it is winter in Canada.
- prompt: Count the words of a string in Rust.
  output: |-
    ```rust
    use std::collections::HashMap;

    fn count_words(text: &str) -> HashMap<String, usize> {
        let mut counts = HashMap::new();
        for word in text.split_whitespace() {
            *counts.entry(word.to_lowercase()).or_insert(0) += 1;
        }
        counts
    }

    fn main() {
        for (word, count) in count_words("the cat saw the dog") {
            println!("{word}: {count}");
        }
    }
    ```

    The `entry` method looks up the key once and returns a mutable reference to its value, inserting zero if the word is new. A hash map has no fixed order, so collect the pairs into a vector and sort it if you want the most frequent words first.
- prompt: What is the chance of at least one six in four rolls of a die?
  output: |-
    It is easier to compute the opposite event, which is that no six appears at all.

    On a single roll, the probability of not getting a six is 5/6. The rolls are independent, so the probability of no six in four rolls is (5/6)^4 = 625/1296, or about 0.482.

    The probability of at least one six is therefore 1 - 625/1296 = 671/1296, which is about **51.8%**.

    A common mistake is to add the probabilities and answer 4/6. That counts the outcomes with several sixes more than once, and it would imply that a six is certain after six rolls. In fact, even with six rolls the chance is only about 66.5%, and you need thirteen rolls to pass 90%.
- prompt: What does a confidentiality clause do?
  output: |-
    A confidentiality clause obliges one or both parties to keep certain information secret and to use it only for the purpose of the contract. A typical clause has four parts.

    First, it defines what counts as confidential, such as prices, customer lists and technical designs. Second, it lists exceptions, usually information that is already public or that was developed independently. Third, it says who may see the information, for example employees and advisers who need it for their work. Finally, it states how long the duty lasts and what must be returned or destroyed when the agreement ends.

    Before signing, check that the definition is not so broad that it prevents you from working for other clients. The rules differ between countries, so ask a lawyer if much is at stake.
- prompt: 请介绍一下怎样学习一门外语。
  output: |-
    学习外语最重要的是每天坚持。每天学习二十分钟，比周末一次学习三个小时更有效。

    首先，掌握发音和最常用的几百个单词，并且把单词放在句子里记忆。其次，多听多读，选择比自己的水平稍微难一点的材料，例如简单的故事和新闻。然后，尽早开口说话，不要害怕犯错误，可以找一位朋友一起练习。

    最后，给自己定一个具体的目标，比如三个月以后能够在餐厅点菜。看到自己的进步，你就会更有动力继续学下去。
- prompt: Compare trains and planes for a 600 km trip, in a table.
  output: |-
    | Factor | High-speed train | Plane |
    |---|---|---|
    | Time on board | About 3 hours | About 1 hour |
    | Time door to door | About 4 hours | About 4 hours |
    | Luggage | Usually included | Often costs extra |
    | Working on the way | Easy | Difficult |
    | Emissions | Low | High |

    At this distance the two take a similar time overall, because stations are in city centres and there is no long wait for security or boarding. The train is usually more comfortable and produces far less carbon dioxide. Flying makes more sense if there is no fast line, if you must cross the sea, or if you are connecting to another flight. In both cases, tickets are cheapest several weeks in advance.
- prompt: I am nervous about my first day at a new job.
  output: |-
    That's completely normal, and it shows that you care about doing well. Remember that they chose you, and nobody expects you to know everything on the first day. Most of it will be spent meeting people, setting up your computer and finding out where the coffee is.

    A little preparation can help. Plan your route and lay out your clothes the night before, so that the morning is calm. Bring a notebook and write down names, because you will hear more of them than anyone could remember. Ask questions freely, since this is the time when people are happiest to answer them.

    If someone invites you to lunch, say yes. And if you come home exhausted, don't take it as a bad sign. Is there a particular part of the day that worries you?
- prompt: Write a shell script that backs up a folder.
  output: |-
    ```bash
    #!/usr/bin/env bash
    set -euo pipefail

    source_dir="$1"
    backup_dir="$2"
    stamp="$(date +%Y-%m-%d)"

    if [ ! -d "$source_dir" ]; then
      echo "No such folder: $source_dir" >&2
      exit 1
    fi

    mkdir -p "$backup_dir"
    tar -czf "$backup_dir/backup-$stamp.tar.gz" -C "$source_dir" .
    echo "Backup complete"
    ```

    The script takes the folder to save and the destination as its two arguments, and writes a compressed archive with today's date in its name. Keep the destination on another disk, and try restoring an archive from time to time to be sure that it works.
- prompt: What causes inflation?
  output: |-
    Inflation is a general rise in prices, and economists usually point to three causes.

    The first is demand. When households and governments try to buy more than the economy can produce, sellers raise their prices. The second is cost. If energy or raw materials become more expensive, firms pass the increase on to their customers. The third is expectations. Workers who expect prices to rise ask for higher wages, and firms that expect higher wages raise prices in advance.

    Central banks respond mainly by raising interest rates, which makes borrowing more expensive and slows spending. The effect takes a year or more to appear, so they must act on forecasts. Most aim for about two percent a year instead of zero, because falling prices make debts harder to repay and can deepen a recession.
- prompt: "Correct this: Me and him goes to the libary yesterday for studying."
  output: |-
    The corrected sentence is: "He and I went to the library yesterday to study."

    There are four changes:

    1. "Me and him" becomes "He and I", because these words are the subject of the sentence. It is also polite to mention yourself last.
    2. "Goes" becomes "went", because "yesterday" tells us that the action happened in the past.
    3. "Libary" is spelled "library", with an r after the b.
    4. "For studying" becomes "to study", because English uses the infinitive to express a purpose.

    A useful test for pronouns is to remove the other person. You would say "I went to the library", never "Me went to the library", so "I" is the right choice here too.
- prompt: Anna is older than Ben. Carl is younger than Ben. Dora is older than Anna. Who is second youngest?
  output: |-
    Let's put the facts in order, one at a time.

    Anna is older than Ben, so Anna comes before Ben if we list people from oldest to youngest. Carl is younger than Ben, so Carl comes after Ben. That gives Anna, Ben, Carl. Dora is older than Anna, so she goes at the front of the list.

    The full order, from oldest to youngest, is Dora, Anna, Ben, Carl.

    Now check each statement against this order. Anna is before Ben, Carl is after Ben, and Dora is before Anna, so all three hold, and no other order is possible. The youngest is Carl, and the person just before him is Ben.

    The second youngest is **Ben**.
- prompt: Почему небо голубое?
  output: |-
    Солнечный свет кажется белым, но на самом деле он состоит из всех цветов радуги. Проходя через атмосферу, он рассеивается на молекулах воздуха. Чем короче волна, тем сильнее рассеяние, поэтому синий свет расходится во все стороны гораздо больше, чем красный.

    На закате лучи проходят через более толстый слой воздуха. Синий свет почти весь теряется по дороге, и мы видим небо красным или оранжевым. На Луне атмосферы нет, поэтому небо там чёрное даже днём.
- prompt: How does HTTPS keep a connection safe?
  output: |-
    HTTPS is ordinary HTTP sent through an encrypted channel called TLS. It provides three things: privacy, integrity and proof of the server's identity.

    When your browser connects, the server presents a certificate that links its domain name to a public key. The browser checks that the certificate was signed by an authority it trusts and that it has not expired. The two sides then agree on a shared secret, using a key exchange that an eavesdropper cannot reproduce. From that point on, every message is encrypted and carries a tag that reveals any tampering.

    It does have limits. Someone watching the network can still see which server you contact and how much data you transfer. A valid certificate also says nothing about whether the owner of the site is honest.
- prompt: Write an HTTP health endpoint in Go.
  output: |-
    ```go
    package main

    import (
        "encoding/json"
        "log"
        "net/http"
    )

    func health(w http.ResponseWriter, r *http.Request) {
        w.Header().Set("Content-Type", "application/json")
        json.NewEncoder(w).Encode(map[string]string{"status": "ok"})
    }

    func main() {
        http.HandleFunc("/health", health)
        log.Fatal(http.ListenAndServe("localhost:8080", nil))
    }
    ```

    The handler sets the content type and writes a small JSON object, and the status code defaults to 200. Keep this endpoint cheap, because a load balancer may call it every few seconds. For production use, create a server with read and write timeouts, so that slow clients cannot hold connections open forever.
- prompt: Plan four weeks of running for a beginner.
  output: |-
    Run three times a week, with a rest day between sessions. Start each one with five minutes of brisk walking.

    - **Week 1:** run for 1 minute, then walk for 2 minutes. Repeat 7 times.
    - **Week 2:** run for 2 minutes, then walk for 2 minutes. Repeat 6 times.
    - **Week 3:** run for 4 minutes, then walk for 2 minutes. Repeat 4 times.
    - **Week 4:** run for 6 minutes, then walk for 1 minute. Repeat 4 times.

    Go slowly enough that you could hold a conversation. If a week feels too hard, repeat it before moving on. Mild stiffness is normal at first, but sharp pain is a reason to stop. If you have a heart condition, talk to your doctor before you begin.
- prompt: Describe a steel water bottle for an online shop.
  output: |-
    Meet the bottle that keeps up with your day. Its double wall of stainless steel holds drinks cold for twenty-four hours or hot for twelve, while the outside stays dry and comfortable to hold.

    The lid seals with half a turn, so you can drop it into your bag next to a laptop without a second thought. The opening is wide enough for ice cubes and a cleaning brush, and the slim base fits most cup holders and bicycle cages.

    It holds 750 ml, weighs just 340 g and comes in four colours: slate, moss, sand and deep blue. Every part can be replaced separately, and we guarantee the insulation for five years. Fill it up in the morning, and leave the disposable bottles on the shelf.
- prompt: What is overfitting?
  output: |-
    Overfitting happens when a model learns the accidents of its training data instead of the pattern behind it. It resembles a student who memorises last year's exam: perfect on the familiar questions, but lost when they change.

    You can detect it by holding back some data for validation. If the training error keeps falling while the validation error starts to rise, the model is overfitting.

    The most reliable remedy is more data. When that is not available, you can use a simpler model, add regularisation such as weight decay or dropout, or stop training early. Be careful not to tune too many choices on the same validation set, because you will gradually overfit that as well. Keep a separate test set, and look at it only once, at the very end.
- prompt: A train covers 210 km in 1 hour 45 minutes. How long does 300 km take?
  output: |-
    First find the speed of the train. 1 hour 45 minutes is 1.75 hours, so

    speed = distance / time = 210 / 1.75 = 120 km/h.

    Next, use that speed to find the time for the longer journey:

    time = distance / speed = 300 / 120 = 2.5 hours.

    Half an hour is 30 minutes, so the journey takes **2 hours 30 minutes**.

    As a check, 120 km/h is 2 km per minute. The extra 90 km therefore takes 45 minutes, and adding that to 1 hour 45 minutes gives the same result. This assumes that the train keeps the same average speed and makes no additional stops along the way.
- prompt: Como cuidar de uma planta de manjericão?
  output: |-
    O manjericão gosta de sol e de calor. Coloque o vaso perto de uma janela onde receba pelo menos cinco horas de luz por dia, longe de correntes de ar frio.

    Regue quando a superfície da terra estiver seca, de preferência de manhã. O vaso deve ter furos no fundo, porque a água parada faz as raízes apodrecerem. Se as folhas ficarem amarelas, provavelmente você está regando demais.

    Na hora de colher, corte as pontas dos ramos logo acima de um par de folhas. Assim a planta cresce mais cheia. Retire também as flores assim que aparecerem, para que as folhas não fiquem amargas. Com esses cuidados, você terá folhas frescas durante vários meses.
- prompt: Write a short incident report for a database outage.
  output: |-
    **Summary.** On Tuesday, the checkout service was unavailable for 38 minutes, from 14:07 to 14:45. About 2,300 orders failed. No data was lost.

    **Cause.** A migration added an index to the orders table without the option that allows concurrent writes. The table was locked, requests queued up behind the lock, and the connection pool was exhausted.

    **Response.** An alert fired after four minutes. The engineer on call first restarted the application, which did not help, and then found and cancelled the migration. The service recovered within a minute.

    **Next steps.** We will set a lock timeout for all migrations, test them against a copy of the production data, and show running migrations on the main dashboard so that the cause is visible sooner.
- prompt: Is it ever right to lie?
  output: |-
    Philosophers disagree. Kant argued that lying is always wrong, because it treats another person as a tool and because trust would be impossible if everyone lied whenever it suited them. Utilitarians reply that what matters is the outcome, so a lie that prevents serious harm may be not only allowed but required.

    Most people take a position in between. They would lie to protect someone from a violent attacker, yet they feel that honesty needs no justification while deception always does. One reason for caution is that we are poor judges in our own case, and easily persuade ourselves that a convenient lie is a kind one.

    A practical test is to ask whether the other person, on learning the whole story later, would thank you or feel betrayed.
- prompt: Write pytest tests for a function that makes URL slugs.
  output: |-
    ```python
    import pytest

    from blog.text import slugify


    @pytest.mark.parametrize(
        ("title", "expected"),
        [
            ("Hello World", "hello-world"),
            ("  extra   spaces  ", "extra-spaces"),
            ("What's new?", "whats-new"),
        ],
    )
    def test_slugify(title, expected):
        assert slugify(title) == expected


    def test_empty_title_is_rejected():
        with pytest.raises(ValueError):
            slugify("")
    ```

    The first test runs once for each pair, so a failure shows exactly which input went wrong. The second checks the error case. You may also want cases for accented letters, very long titles and titles that contain only punctuation.
- prompt: How do bees make honey?
  output: |-
    Honey begins as nectar, a thin, sweet liquid that flowers produce to attract insects. A worker bee sucks it up with her tongue and stores it in a special stomach, visiting dozens of flowers on each trip.

    Back at the hive, she passes the nectar to other workers. They add enzymes that break its sugar into simpler forms, and then spread it in the wax cells of the comb. At this stage it is still mostly water, so the bees fan it with their wings until it thickens. When it is ready, they seal each cell with a wax lid.

    The result contains so little water that bacteria cannot grow in it, which is why it keeps for years. The colony lives on this store through the winter, when there are no flowers.
- prompt: "Is this review positive or negative? The room was lovely, but the noise kept us awake and nobody at the desk cared."
  output: |-
    The review is mostly **negative**.

    It opens with a compliment, "the room was lovely", but the word "but" signals that what follows matters more to the writer. Two complaints come next. The noise prevented the guests from sleeping, which is the main purpose of a hotel, and the staff did not respond when they were told about it.

    By aspect, the sentiment is:

    - Room: positive
    - Noise: negative
    - Service: negative

    On a scale of five stars, this guest would probably give two. If you are replying on behalf of the hotel, apologise for the response at the desk first, since being ignored often upsets people more than the original problem, and then explain what you will do about the noise.
- prompt: 日本の四季について教えてください。
  output: |-
    日本には春、夏、秋、冬の四つの季節があります。

    春には桜が咲き、多くの人が公園で花見を楽しみます。六月ごろには梅雨があり、雨の日が続きます。夏はとても蒸し暑く、各地で祭りや花火大会が開かれます。秋になると涼しくなり、山の紅葉がきれいです。冬は北の地方で雪がたくさん降ります。

    旅行をするなら、天気がおだやかな春か秋がおすすめです。ただし、人気のある場所は混むので、早めにホテルを予約してください。
- prompt: How do I undo my last git commit?
  output: |-
    It depends on whether you have already pushed it.

    If the commit is only on your machine, move the branch back by one and keep your changes:

    ```bash
    git reset --soft HEAD~1
    ```

    If you only want to fix the message or add a forgotten file, use `git commit --amend` instead.

    If other people may have pulled the commit, do not rewrite the history. Create a new commit that reverses it:

    ```bash
    git revert HEAD
    git push
    ```

    Be careful with `git reset --hard`, which also throws away any uncommitted work. If you remove a commit by mistake, `git reflog` lists where the branch has been, and you can usually recover it from there.
- prompt: Write a dialogue between a customer and a bicycle mechanic.
  output: |-
    Customer: Good morning. My bike makes a clicking noise whenever I go uphill.

    Mechanic: Does it click once for each turn of the pedals, or all the time?

    Customer: Once for each turn, I think. It started last week, after I rode through the rain.

    Mechanic: Then it's probably a loose pedal. Let me have a look. Yes, there it is. Your chain is quite worn as well.

    Customer: Is that expensive to fix?

    Mechanic: A new chain is twenty-five, including the work. If you leave it much longer, it will damage the gears, and that costs three times as much.

    Customer: All right, go ahead. When can I pick it up?

    Mechanic: Any time after four. I'll check the brakes while it's here.
- prompt: Prove that the sum of two odd numbers is even.
  output: |-
    Let a and b be odd integers. By definition, an odd integer is one more than a multiple of two, so there are integers m and n such that

    a = 2m + 1 and b = 2n + 1.

    Adding the two equations gives

    a + b = 2m + 2n + 2 = 2(m + n + 1).

    Since m and n are integers, m + n + 1 is also an integer. The sum is therefore two times an integer, which is exactly the definition of an even number. This completes the proof.

    For example, 7 + 11 = 18, where m = 3 and n = 5. Notice that we need two different letters. Writing both numbers as 2n + 1 would prove the claim only when they are equal.
- prompt: Why do rivers meander?
  output: |-
    A river never flows perfectly straight, and any small bend tends to grow. Water moves fastest along the outside of a curve, where it wears away the bank. On the inside it moves slowly and drops the sand and gravel that it carries. With one bank retreating and the other advancing, the bend shifts sideways and becomes wider each year.

    Eventually the loop may grow so large that its two ends almost touch. During a flood, the river cuts through the narrow neck and takes the shorter route. The abandoned loop remains as a curved pool, known as an oxbow lake, which slowly fills with mud and reeds.

    Meanders are most pronounced on flat plains with soft soil. In the mountains, hard rock and steep slopes keep the channel in place.
- prompt: Write a Docker Compose file for a web app with PostgreSQL.
  output: |-
    ```yaml
    services:
      web:
        build: .
        ports:
          - "127.0.0.1:8000:8000"
        environment:
          DATABASE_HOST: db
        depends_on:
          - db
      db:
        image: postgres:16
        environment:
          POSTGRES_PASSWORD: ${DB_PASSWORD}
        volumes:
          - data:/var/lib/postgresql/data

    volumes:
      data:
    ```

    Start both services with `docker compose up`. The application reaches the database under the host name `db`, and the named volume keeps the data when the container is replaced. Put the password in a `.env` file that is not committed to version control. The database may need a few seconds before it accepts connections, so the application should retry at startup.
- prompt: Explain gravity to a six-year-old.
  output: |-
    Have you noticed that when you jump, you always come back down? That's because the Earth is pulling on you. We call that pull gravity. You can't see it, but it is there all the time, like a gentle hug that never lets go.

    Gravity pulls on everything. It makes your ball fall when you throw it, it makes the rain come down from the clouds, and it keeps the milk inside your cup. Without it, you would float out of bed at night, and so would your pillow!

    Big things pull harder than small things. The Moon is smaller than the Earth, so its pull is weaker. If you went there, you could jump higher than your own head. Shall we drop a sock and a spoon, and see which one lands first?
- prompt: Come si prepara un buon caffè con la moka?
  output: |-
    Riempi la caldaia con acqua fresca fino alla valvola, senza superarla. Metti il caffè macinato nel filtro, formando una piccola montagna, ma non premerlo con il cucchiaino, altrimenti l'acqua farà fatica a passare.

    Chiudi bene la moka e mettila sul fuoco basso. Quando il caffè comincia a salire, resta vicino ai fornelli e spegni appena senti il primo gorgoglio: l'ultima parte è la più amara. Prima di versarlo nelle tazzine, mescolalo per rendere il sapore uniforme.

    Dopo l'uso, lava tutti i pezzi con acqua calda e lasciali asciugare separati. Conserva il caffè in un barattolo chiuso, lontano dalla luce e dal calore, e cambia la guarnizione quando diventa dura.
- prompt: What is wrong with `def add(item, items=[])` in Python?
  output: |-
    The default value is created once, when the function is defined, and not each time it is called. Every call that omits the argument therefore shares the same list, so items from earlier calls appear in later ones.

    The usual fix is to use `None` as the default and create the list inside the function:

    ```python
    def add(item, items=None):
        if items is None:
            items = []
        items.append(item)
        return items
    ```

    Now `add(1)` returns `[1]` and a later `add(2)` returns `[2]`, as you would expect. The same problem affects dictionaries, sets and any other mutable object. Numbers, strings and tuples are safe as defaults, because they cannot be changed in place. Most linters will warn you about this mistake.
- prompt: What was the Silk Road?
  output: |-
    The Silk Road was not a single road but a network of trade routes that linked China with Central Asia, India, Persia and the Mediterranean for about fifteen hundred years. Few merchants travelled the whole way. Goods passed from one caravan to the next in oasis cities such as Samarkand and Kashgar, becoming more expensive at each stage.

    Silk, porcelain and tea moved west, while horses, glass and silver moved east. Ideas travelled with them. Buddhism reached China along these routes, and the technique of making paper spread in the opposite direction. So did diseases, probably including the plague.

    The overland trade declined as ships became able to carry larger loads more cheaply. The name itself is modern, and was made popular by a German geographer in the nineteenth century.
- prompt: Suggest names for a neighbourhood bakery.
  output: |-
    Here are some ideas, each with a different mood:

    1. **Early Crumb** is friendly and suggests fresh bread at dawn.
    2. **The Corner Loaf** is simple, and tells people where to find you.
    3. **Flour and Hour** hints at slow, patient baking.
    4. **Second Rise** would suit an owner who is starting a new career.
    5. **Butter Street** sounds right for a shop that specialises in pastries.

    Before you decide, say each name aloud as if you were answering the phone, and ask a few friends to spell it. Then check that no nearby business uses it and that a matching web address is available. If you tell me more about your town and what you bake, I can suggest something more personal.
- prompt: Reverse a linked list in C.
  output: |-
    ```c
    struct node {
        int value;
        struct node *next;
    };

    struct node *reverse(struct node *head) {
        struct node *previous = NULL;
        while (head != NULL) {
            struct node *next = head->next;
            head->next = previous;
            previous = head;
            head = next;
        }
        return previous;
    }
    ```

    The loop walks through the list once and turns each pointer around. It must save the next node before overwriting the link, or the rest of the list would be lost. The function takes linear time and constant memory, and it handles an empty list correctly by returning `NULL`. Remember to store the result, because the old head is now the last node.
- prompt: What will the weather be here tomorrow?
  output: |-
    I can't tell you that, because I don't know where you are and I have no access to live forecasts. Any answer I gave would be a guess.

    The most reliable source is usually your national weather service, which publishes forecasts and warnings on its website. The weather app on your phone is fine for everyday use, and a rain radar map is the best guide to the next hour or two.

    When you read the forecast, keep in mind that a 30% chance of rain does not mean that it will rain for 30% of the day. It means that on days like this one, it rains about three times out of ten. If you paste the forecast here, I can help you decide what to wear or whether to change your plans.
- prompt: How much will 1,000 grow to in three years at 5% compound interest?
  output: |-
    With compound interest, each year's interest is added to the balance and earns interest itself.

    - After year 1: 1,000 * 1.05 = 1,050.00
    - After year 2: 1,050 * 1.05 = 1,102.50
    - After year 3: 1,102.50 * 1.05 = 1,157.63

    You will have about **1,157.63**. The general formula is A = P(1 + r)^n, where P is the starting amount, r is the yearly rate and n is the number of years.

    Simple interest would give only 1,150. The gap is small at first, but it widens with time: at this rate, the money doubles in a little over fourteen years instead of twenty.
- prompt: Write the opening of a cover letter for a nurse.
  output: |-
    Dear Ms Haddad,

    I am writing to apply for the position of senior nurse in your emergency department. For the past six years I have worked on a busy surgical ward, where I coordinate the night team and supervise students during their placements.

    Last year I led a project to improve the way we hand over patients between shifts. We introduced a short checklist at the bedside, and medication errors on the ward fell by a third. The experience taught me that small, consistent habits protect patients better than heroic effort does.

    I am drawn to your hospital because of its reputation for training and its close ties with the local community. I stay calm under pressure, I enjoy teaching, and I would welcome the chance to discuss how I could contribute to your team.
- prompt: How does a battery store energy?
  output: |-
    A battery stores energy in chemical form. It has two electrodes made of different materials, separated by an electrolyte that lets ions pass but blocks electrons. One material gives up electrons easily, and the other readily accepts them.

    When you connect a device, the electrons can finally travel from one side to the other through the wire, doing useful work on the way. At the same time, ions move through the electrolyte to keep the charge balanced. The battery is empty when the materials have finished reacting.

    In a rechargeable battery, an external voltage drives the reaction backwards. The process is never perfect, and each cycle causes a little permanent damage. Heat speeds up this ageing, so a phone battery lasts longer if you keep it cool and avoid leaving it fully charged for days.
- prompt: Centre a card on a page with CSS.
  output: |-
    ```css
    body {
      display: grid;
      place-items: center;
      min-height: 100vh;
      margin: 0;
    }

    .card {
      width: min(90%, 24rem);
      padding: 2rem;
      border-radius: 8px;
      background: white;
      box-shadow: 0 2px 8px rgba(0, 0, 0, 0.15);
    }
    ```

    The grid centres its child both horizontally and vertically. The minimum height is important: without it, the body is only as tall as its content, and there is no space in which to centre anything. The card takes most of the width on a phone but stops growing on larger screens, which keeps the lines of text short enough to read comfortably.
- prompt: How should a beginner open a game of chess?
  output: |-
    Follow a few principles instead of memorising long sequences of moves. Start by putting a pawn in the centre, with e4 or d4, which opens lines for your bishop and queen. Then bring out your knights and bishops, aiming them at the central squares. Try not to move the same piece twice until the others are developed.

    Castle early, ideally within the first ten moves, so that your king is safe and your rooks can work together. Resist the temptation to attack with the queen straight away, as your opponent will gain time by chasing her around the board.

    Above all, before every move, ask what your opponent's last move threatens. Most games between beginners are decided by a piece that was left undefended, and not by the choice of opening.
- prompt: Write release notes for a note-taking app.
  output: |-
    ## Version 2.4

    ### New

    - You can now search inside attached PDF files.
    - Notes can be pinned to the top of any folder.
    - The editor supports tables, with keyboard shortcuts for adding rows.

    ### Improved

    - Large notebooks open about twice as fast.
    - The dark theme has better contrast for links and code.

    ### Fixed

    - Edits made offline are no longer lost when two devices sync at the same time.
    - Reminders now follow your time zone when you travel.

    The update installs automatically the next time you open the app. The first start may take a minute while the search index is rebuilt. Thank you to everyone who reported problems and sent us suggestions.
- prompt: Does ice cream cause drowning? Their numbers rise together.
  output: |-
    No. This is a case of correlation without causation. Both numbers rise because of a third factor, which is hot weather. On warm days more people buy ice cream, and more people go swimming, so there are more accidents in the water. Statisticians call such a hidden factor a confounder.

    You could test this by comparing only days with the same temperature. If the link disappears within those groups, the weather explains it. The strongest evidence would come from an experiment in which people are assigned to groups at random, because chance then balances all the other factors, including those that nobody has thought of.

    Whenever two things move together, consider four possibilities: the first causes the second, the second causes the first, something else causes both, or it is simply a coincidence.
- prompt: How do I fix a flat bicycle tyre?
  output: |-
    Take the wheel off and let out any remaining air. Hook a tyre lever under the edge of the tyre, slide it around the rim until one side is free, and pull out the inner tube.

    To find the hole, pump the tube up a little and listen for the hiss, or hold it under water and watch for bubbles. Dry the spot, roughen it with sandpaper, and spread on a thin layer of glue. Wait until the glue is no longer wet, then press the patch on firmly for a minute.

    Before you put the tube back, check the inside of the tyre carefully for the thorn or piece of glass that caused the puncture. Then push the tyre onto the rim with your thumbs, making sure that the tube is not pinched, and inflate it to the pressure printed on the side.
- prompt: What makes a piece of music sound sad?
  output: |-
    Several things work together. The best known is the minor key, in which the third note of the scale is slightly lower than in a major key. Listeners who grew up with Western music tend to hear it as darker, although this is partly learned and does not hold in every tradition.

    Tempo matters at least as much. Sad music is usually slow and quiet, with smooth melodies that move in small steps and often fall at the end of a phrase. These are the same features that we hear in the voice of a person who is unhappy, which may be why they affect us so directly.

    Composers also create longing by holding a note that clashes with the chord and resolving it late. Curiously, many people find such music comforting, perhaps because it lets them feel sorrow without any real loss.
- prompt: Write the minutes of a short team meeting.
  output: |-
    **Present:** Amira, Jonas, Wei and Sofia

    **1. Launch date.** Testing has found two serious problems with the payment page. The team agreed to delay the launch by one week instead of releasing with known faults.

    **2. Customer survey.** Wei reported that 140 people have replied so far. Most like the new design, but many find it hard to change their delivery address.

    **3. Hiring.** Three candidates will be interviewed on Friday.

    **Actions**

    - Jonas will fix the payment page by Wednesday.
    - Sofia will tell the sales team about the new date.
    - Wei will propose a simpler address form.

    The next meeting is on Monday at 9:30, in the small conference room.
